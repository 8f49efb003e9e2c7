"""The two ways to train every kind of RBM: `fit`, and `fill_grad` in a loop of one's own."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._args.gibbs import draw_key
from .._kernels import synchronize
from .._utils import ranks
from .._utils.checks import as_tensor, integer, math_dtype
from .._utils.devices import send
from .._utils.rows import Rows
from . import _fit, _update
from ._batches import Convert, batches_of, row_weights
from ._inference import Machine
from ._options import Options
from ._state import TrainingState

_Self = TypeVar("_Self", bound="Trainable")


class Fed:
    """Data for `fit`, with the function that turns a batch of it into the model's input."""

    def __init__(self, data: Any, before: Convert) -> None:
        self.data, self.before = data, before


class Trainable(Machine):
    def _allocate(self, name: str, shape: tuple[int, ...], visible: int, **factory: Any) -> None:
        """Makes the learned weights `name`, the biases, and the state of training."""
        self._learned = name
        weight = nn.Parameter(torch.empty(shape, **factory))
        self.register_parameter(name, weight)
        self.visible_bias = nn.Parameter(weight.new_empty(visible))
        self.hidden_bias = nn.Parameter(weight.new_empty(shape[0]))
        self.state = TrainingState().to(weight.device)
        self.reset_parameters()

    def _own(self) -> tuple[Tensor, Tensor, Tensor]:
        return getattr(self, self._learned), self.visible_bias, self.hidden_bias

    def reset_parameters(self) -> None:
        """Draw small weights, set the biases to zero, and forget all training."""
        nn.init.normal_(self._own()[0], std=0.01)
        nn.init.zeros_(self.visible_bias)
        nn.init.zeros_(self.hidden_bias)
        self.state.clear()

    @property
    def history(self) -> dict[str, list[float]]:
        """The mean "reconstruction_error" and "free_energy" of 200 rows after each epoch."""
        columns = self.state.history.view(-1, len(_fit.METRICS)).T.tolist()
        return dict(zip(_fit.METRICS, columns, strict=True))

    @torch.no_grad()
    def init_bias(self: _Self, data: Any) -> _Self:
        """Set the visible biases so that they alone give the data's means.

        Args:
            data: A tensor or an array of rows, dense or sparse.

        Returns:
            The model itself.
        """
        rows, total = Rows("data", data).filled(), self.visible_bias.new_zeros(())
        for chunk in rows.chunks():
            total = total + self._rows(chunk.to(total.device), torch.float64, "data").sum(0)
        if total.is_cuda:
            synchronize()
        means = (total / rows.count).view(len(self.visible_bias), -1).mean(1)
        self.visible_bias.copy_(self._units.activation(means))
        return self

    def fit(
        self: _Self,
        data: Any,
        epochs: int = 10,
        batch_size: int = 100,
        lr: float = 0.05,
        steps: int = 1,
        persistent: bool = False,
        generator: torch.Generator | None = None,
        *,
        temperatures: int = 1,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        center: bool = False,
        sparsity_target: float | None = None,
        sparsity_cost: float = 1.0,
        sample_weight: Any = None,
        shuffle: bool = True,
        group: Any = None,
        progress: bool = True,
    ) -> _Self:
        """Train for more epochs. Frozen parameters stay as they are.

        The state dict holds the chains, the momentum and the random state, so a model that loads
        it continues exactly as this one would.

        Args:
            data: A tensor or an array of rows, dense or sparse, on any device; or a Dataset, a
                DataLoader or another iterable of batches. Of (input, label), the input is used.
            epochs: The passes over the data.
            batch_size: The rows in an update, and the number of persistent chains.
            lr: The learning rate, applied to batch-mean gradients. Gaussian units need standardised
                data and about 0.001 to 0.01.
            steps: The Gibbs rounds in an update: the k of CD-k.
            persistent: Whether the chains continue from one update to the next.
            generator: The source of shuffles and draws. By default a model continues its last
                run's random state, which the first run seeds from torch's global generator.
            temperatures: More than 1 gives parallel tempering, with persistent chains at that many
                evenly spaced inverse temperatures from 1 to 0.
            momentum: As in SGD.
            weight_decay: The L2 penalty on the weights.
            center: Whether to take the steps of a model whose units are centred on their running
                means. It usually learns a better model, and the parameters keep their meaning.
            sparsity_target: The mean activity that each hidden unit is pushed toward.
            sparsity_cost: The strength of that push.
            sample_weight: A weight for each row of an array. Only their ratios matter.
            shuffle: Whether an array or a Dataset is shuffled for each epoch.
            group: A `torch.distributed` group whose ranks each pass their own shard. They start
                from the first rank's weights, sum their statistics, and draw different numbers.
            progress: Whether to show a progress bar.

        Returns:
            The model itself.

        Raises:
            FloatingPointError: If training diverges. The model keeps its last finite weights.
        """
        data, before = (data.data, data.before) if isinstance(data, Fed) else (data, None)
        epochs, size = integer("epochs", epochs, 0), integer("batch_size", batch_size, 1, 2**31 - 1)
        device, dtype = self.hidden_bias.device, math_dtype(self.hidden_bias.dtype)
        width = torch.Size(self._shape).numel()
        with self._working():
            ranks.check_group(group)
            batches = batches_of(
                data, size, shuffle, before, self._units, width, device, dtype,
                epochs=epochs, sample_weight=sample_weight, group=group,
            )  # fmt: skip
            options = Options(
                steps, batches.size if persistent or temperatures != 1 else 0, temperatures, center,
                sparsity_target, sparsity_cost, lr, momentum, weight_decay, group,
            )  # fmt: skip
            generator = self.state.generator(generator)
            frozen = tuple(not parameter.requires_grad for parameter in self._own())
            if all(frozen):
                raise ValueError("every parameter is frozen. Call requires_grad_() before fit.")
            total = batches.count and epochs * -(-batches.count // batches.size)
            hidden = not progress or ranks.rank(group) > 0
            with tqdm(total=total, desc=type(self).__name__, unit="batch", disable=hidden) as bar:
                model, state = self._network(), self.state
                for checkpoint in _fit.run_epochs(
                    model, state.memory(), batches, options, generator, epochs, frozen,
                    first_epoch=len(state.history) + 1,
                ):  # fmt: skip
                    self._commit(checkpoint)
                    bar.update(checkpoint.updates)
                    if checkpoint.metrics:
                        bar.set_postfix(error=checkpoint.metrics[-1][0], refresh=False)
        return self

    def _commit(self, checkpoint: _fit.Checkpoint) -> None:
        state = self.state
        for parameter, value in zip(self._network().parameters, checkpoint.parameters, strict=True):
            parameter.copy_(value)
        state.keep(checkpoint.memory)
        if checkpoint.random_state is not None:
            dtype, device = math_dtype(self.hidden_bias.dtype), state.format.device
            rows = send(torch.tensor(checkpoint.metrics, dtype=dtype, device="cpu"), device)
            state.history = torch.cat([state.history.to(rows).view(-1, rows.shape[1]), rows])
            state.random_state = send(checkpoint.random_state, device)

    def fill_grad(
        self,
        v: Tensor,
        steps: int = 1,
        persistent: bool = False,
        *,
        temperatures: int = 1,
        center: bool = False,
        sparsity_target: float | None = None,
        sparsity_cost: float = 1.0,
        sample_weight: Any = None,
        group: Any = None,
        generator: torch.Generator | None = None,
    ) -> None:
        """Add the gradient of the batch's mean negative log-likelihood to each `.grad`.

        It stands where `loss.backward()` would, before any optimizer's step. The first batch
        sets the number of persistent chains. On a GPU, a batch with bad values adds zeros.

        Args:
            v: (rows, ...), one batch on the model's device.
            steps, persistent, temperatures, center, sparsity_target, sparsity_cost, group: As in
                `fit`.
            sample_weight: (rows,). Only their ratios matter.
            generator: The source of the random draws. By default torch's global one.

        Example:
            >>> model = RBM(16, 8)
            >>> optimizer = torch.optim.Adam(model.parameters())
            >>> for batch in torch.rand(5, 20, 16):
            ...     optimizer.zero_grad()
            ...     model.fill_grad(batch, persistent=True)
            ...     optimizer.step()
        """
        with self._working() as net:
            v = self._rows(as_tensor("v", v).detach(), net.b.dtype)
            if len(v) == 0:
                raise ValueError("v must have at least one row.")
            chains = len(self.state.memory()["chains"]) // integer("temperatures", temperatures, 1)
            options = Options(
                steps, (chains or len(v)) if persistent or temperatures > 1 else 0, temperatures,
                center, sparsity_target, sparsity_cost, group=group,
            )  # fmt: skip
            weights = row_weights(sample_weight, len(v), v.device, v.dtype, group)
            key = draw_key(generator, v.device)
            gradients, memory = _update.gradients(
                net, self.state.memory(), v, weights, options, key
            )
            self.state.keep(memory)
        for parameter, gradient in zip(self._own(), gradients, strict=True):
            if parameter.requires_grad:
                parameter.backward(gradient.reshape(parameter.shape).to(parameter.dtype))
