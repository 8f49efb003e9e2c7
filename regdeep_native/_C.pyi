# Each kernel takes a backend, and then by name the fields of its struct in csrc/*/args.h. A tensor
# that is left out is null. Sizes come from the tensors, and workspace from their `new_empty`.
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

from torch import Tensor

_Backend: TypeAlias = tuple[int, int, int, int]
_Fault: TypeAlias = tuple[int, int]
_Struct: TypeAlias = tuple[Any, ...]  # a named tuple of its fields

cpu_tables: dict[str, int]
thread_pool: str  # the file of torch's OpenMP runtime, or empty if it has none
cuda_table: int
cuda_runtime: int
constant_bytes: int
cuda_note: str
run_corners: int
most_key_words: int

class Border:
    reflect: ClassVar[Border]
    replicate: ClassVar[Border]
    circular: ClassVar[Border]
    constant: ClassVar[Border]

class Family:
    bernoulli: ClassVar[Family]
    gaussian: ClassVar[Family]
    categorical: ClassVar[Family]

class Rule:
    decay: ClassVar[Rule]
    sgd: ClassVar[Rule]
    adamw: ClassVar[Rule]

class Solver:
    omp: ClassVar[Solver]
    lasso: ClassVar[Solver]
    group_lasso: ClassVar[Solver]
    support: ClassVar[Solver]

class Window:
    def __init__(
        self,
        *,
        radius: tuple[int, ...],
        sigmas: tuple[float, ...],
        disc: bool,
        l1: bool,
        border: Border,
        coupled: bool,
    ) -> None: ...

def bilateral_plan(
    backend: _Backend, /, *, window: Window, x: Tensor, guide: Tensor | None
) -> tuple[int, bool, int, int]: ...
def bilateral_forward(
    backend: _Backend,
    /,
    *,
    window: Window,
    x: Tensor,
    guide: Tensor | None = None,
    sigmas: Tensor | None = None,
    iterations: int,
    keep: int,
    output: Tensor | None = None,
    carry: Tensor | None = None,
    shift: Tensor | None = None,
    normaliser: Tensor | None = None,
    check_scale: bool = False,
    scale_fault: _Fault | None = None,
) -> bool | None: ...
def refuses_sample(
    backend: _Backend, /, *, expect: int, fault: _Fault | None, image: Tensor, mask: Tensor | None
) -> bool: ...
def bilateral_backward(
    backend: _Backend,
    /,
    *,
    window: Window,
    x: Tensor,
    guide: Tensor | None,
    sigmas: Tensor | None,
    scaled: Tensor,
    drift: Tensor,
    padded_input: Tensor,
    padded_guide: Tensor | None,
    grad_input: Tensor,
    grad_guide: Tensor | None,
    sigma_sums: Tensor | None,
) -> None: ...
def joint_forward(backend: _Backend, /, *, output: Tensor, **inputs: Any) -> bool: ...
def joint_backward(
    backend: _Backend,
    /,
    *,
    grad: Tensor,
    grad_input: Tensor | None,
    grad_guide: Tensor | None,
    grad_mask: Tensor | None,
    sigma_sums: Tensor | None,
    **inputs: Any,
) -> bool: ...
def lattice_build(
    backend: _Backend,
    /,
    *,
    mesh: _Struct,
    layout: _Struct,
    mask: Tensor | None,
    stand_in: Tensor | None,
    keys: Tensor | None = None,
    allocate: Callable[[int, int], _Struct] | None = None,
    most_vertices: int = 0,
) -> Any: ...
def lattice_link(
    backend: _Backend, /, *, mesh: _Struct, layout: _Struct, sorted: Tensor, keys: Tensor
) -> None: ...
def mesh_splat(
    backend: _Backend,
    /,
    *,
    mesh: _Struct,
    table: Tensor,
    values: Tensor,
    scale: Tensor | None,
    counts: bool,
    partial: Tensor | None,
) -> None: ...
def mesh_blur(
    backend: _Backend,
    /,
    *,
    mesh: _Struct,
    table: Tensor,
    result: Tensor,
    spare: Tensor,
    transposed: bool,
) -> None: ...
def mesh_slice(
    backend: _Backend,
    /,
    *,
    mesh: _Struct,
    table: Tensor,
    values: Tensor,
    scale: Tensor | None,
    base: Tensor | None,
    gain: float,
    totals: Tensor | None,
) -> None: ...
def field_step(
    backend: _Backend,
    /,
    *,
    terms: Sequence[dict[str, Any]],
    values: Tensor,
    width: int,
    counts: bool = False,
    softmax: bool = False,
    beliefs: Tensor | None = None,
    result: Tensor | None = None,
) -> None: ...
def mesh_backward(
    backend: _Backend,
    /,
    *,
    mesh: _Struct,
    table: Tensor,
    values: Tensor,
    scale: Tensor | None,
    counts: bool,
    grad_coordinates: Tensor,
) -> None: ...
def gibbs_chain(
    backend: _Backend,
    /,
    *,
    weight: Tensor,
    visible: Tensor,
    visible_bias: Tensor,
    hidden_bias: Tensor,
    family: Family,
    categories: int,
    clamp: Tensor | None,
    key: Tensor,
    first_step: int,
    steps: int,
    hidden: Tensor,
    temperatures: int,
    update: int,
) -> None: ...
def conv_up(
    backend: _Backend,
    /,
    *,
    weight: Tensor,
    visible: Tensor,
    hidden: Tensor | None,
    hidden_bias: Tensor,
    key: Tensor | None,
    half_step: int,
    update: int,
    shares: Tensor | None,
    weight_sums: Tensor | None,
    hidden_sums: Tensor | None,
) -> None: ...
def conv_down(backend: _Backend, /, *, weight: Tensor, visible: Tensor, hidden: Tensor) -> None: ...
def gibbs_draw(
    backend: _Backend,
    /,
    *,
    input: Tensor,
    bias: Tensor | None,
    family: Family,
    categories: int,
    clamp: Tensor | None = None,
    key: Tensor,
    half_step: int,
    update: int,
    state: Tensor | None,
    terms: Tensor | None = None,
) -> None: ...
def can_draw(input: Tensor, most_values: int, /) -> bool: ...
def draw_units(
    backend: _Backend, input: Tensor, state: Tensor, key: Tensor, family: int, /
) -> None: ...
def split_weights(backend: _Backend, /, *, weight: Tensor, up: Tensor, down: Tensor) -> None: ...
def train_rbm(
    backend: _Backend,
    /,
    *,
    weight: Tensor,
    data: Tensor,
    visible_bias: Tensor,
    hidden_bias: Tensor,
    key: Tensor,
    steps: int,
    family: Family,
    categories: int,
    basis: Tensor | None,
    row_weights: Tensor | None,
    batch: int,
    first_update: int,
    temperatures: int,
    weight_lr: float,
    visible_lr: float,
    hidden_lr: float,
    multiply: Callable[..., None] | None,
    **rows_settings_and_memory: float | Tensor | None,
) -> None: ...
def divergence(
    backend: _Backend,
    /,
    *,
    weight: Tensor,
    data: Tensor,
    visible_bias: Tensor,
    hidden_bias: Tensor,
    weight_velocity: Tensor,
    visible_velocity: Tensor,
    hidden_velocity: Tensor,
    key: Tensor,
    steps: int,
    start: Tensor | None,
    first_step: int,
    end: Tensor,
    data_fault: _Fault | None,
    start_fault: _Fault | None,
    multiply: Callable[..., None] | None,
) -> None: ...
def scale_rows(
    backend: _Backend,
    /,
    *,
    input: Tensor,
    result: Tensor,
    mask: Tensor | None,
    sizes: Tensor,
    lengths: Tensor | None,
) -> None: ...
def sparse_code(
    backend: _Backend,
    /,
    *,
    problem: tuple[Any, ...],
    outcomes: Tensor,
    largest: float,
    dictionary: Tensor | None,
    gram: Tensor | None = None,
    curvature: Tensor | None = None,
    columns: Tensor | None = None,
    squares: Tensor | None = None,
    only_doubtful: bool = False,
    most_slots: int | None = None,
    round: int = 0,
    slots: Tensor | None = None,
    wanted: Tensor | None = None,
    workspace: Tensor | None = None,
    stored: tuple[Tensor, ...] | None = None,
    input: Tensor | None = None,
    mask: Tensor | None = None,
    sizes: Tensor | None = None,
    targets: Tensor | None = None,
    tols: Tensor | None = None,
    support: Tensor | None = None,
    grad: Tensor | None = None,
    scaled_codes: Tensor | None = None,
    group_grad: Tensor | None = None,
    dense: Tensor | None = None,
    compact: tuple[Tensor, ...] | None = None,
    unfinished: tuple[int, int] | None = None,
    short: tuple[int, int] | None = None,
    overflow: tuple[int, int] | None = None,
) -> Tensor | None: ...
def subtract_codes(
    backend: _Backend,
    /,
    *,
    codes: tuple[Tensor, ...],
    dictionary: Tensor,
    start: Tensor | None = None,
    stored: tuple[Tensor, ...] | None = None,
    result: Tensor,
    measures: Tensor | None,
) -> None: ...
def sum_codes(
    backend: _Backend,
    /,
    *,
    codes: tuple[Tensor, ...],
    rows: Tensor | None = None,
    stored: tuple[Tensor, ...] | None = None,
    cross: Tensor,
    gram: Tensor | None,
) -> None: ...
def descend_atoms(
    backend: _Backend, /, *, gram: Tensor, dictionary: Tensor, cross: Tensor, positive: bool
) -> None: ...
def sweep_atoms(
    backend: _Backend,
    /,
    *,
    dictionary: Tensor,
    residual: Tensor,
    free_weights: bool,
    starts: Tensor,
    users: Tensor,
    weights: Tensor,
    result: Tensor,
) -> None: ...
def correlate(
    backend: _Backend,
    /,
    *,
    input: Tensor,
    dictionary: Tensor,
    result: Tensor,
    by_rows: bool = False,
    fingerprint: bool = False,
    changed: Tensor | None = None,
) -> int | None: ...
def learn_online(
    backend: _Backend,
    /,
    *,
    problem: tuple[Any, ...],
    rule: tuple[Any, ...],
    input: Tensor,
    dictionary: Tensor,
    gram: Tensor,
    cross: Tensor,
    seen: int,
    gram_by_rows: bool,
) -> float: ...
def update_by_gram(
    backend: _Backend, /, *, gram: Tensor, cross: Tensor, **factor: Tensor | float | None
) -> None: ...
def update_by_entries(
    backend: _Backend,
    /,
    *,
    x: _Struct,
    kl: bool,
    partner: Tensor,
    totals: Tensor | None,
    tol: float,
    **factor: Tensor | float | None,
) -> None: ...
def multiply_entries(
    backend: _Backend, /, *, x: _Struct, partner: Tensor, result: Tensor
) -> None: ...
def compress_matrix(
    backend: _Backend, /, *, dense: Tensor, known: Tensor | None, result: _Struct
) -> None: ...
def transpose_matrix(backend: _Backend, /, *, x: _Struct, result: _Struct) -> None: ...
def write_constant(backend: _Backend, /, *, input: int, output: int, bytes: int) -> None: ...
def check_range(
    backend: _Backend,
    /,
    *,
    input: Tensor,
    output: Tensor | None,
    low: float,
    high: float,
    copies: bool,
    fault: _Fault,
) -> None: ...
def optimizer_step(
    backend: _Backend,
    /,
    *,
    rule: Rule,
    groups: Sequence[Any],
    advance: bool,
    others: Sequence[Any],
    rest: Any,
    increment_versions: Any,
    clock: Tensor,
    rates: Sequence[float | Tensor] | None,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    lr_fault: _Fault | None,
) -> bool: ...
def chain_fits(visibles: int, hiddens: int, element_bytes: int, /) -> bool: ...
def lattice_chunks(width: int, pixels: int, /) -> tuple[int, int]: ...
def terms_width(units: int, /) -> int: ...
def philox(counter: tuple[int, int, int, int], key: int, /) -> tuple[int, int, int, int]: ...
def step_chunks(sizes: list[int], /) -> list[tuple[int, int, int]]: ...
