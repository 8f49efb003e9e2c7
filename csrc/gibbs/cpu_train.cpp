// Trains an RBM on many batches in one parallel region. `rbm/_update.py` has the same steps in
// Python.
//
// A thread owns whole panels of hidden units, whose weights then never leave its cache. Sums across
// panels are added in the panels' order, so the number of threads changes no bit.
#include <optional>

#include "common/kernels.h"
#include "common/product.h"
#include "common/threads.h"
#include "gibbs/draw.h"
#include "gibbs/feedback.h"

namespace regdeep::REGDEEP_ISA {
namespace {

// A padded copy of a vector, or zeros for null, that is written back at the end.
template <class T>
class Padded : public std::vector<T> {
 public:
  Padded(void* source, int64_t count, int64_t room)
      : std::vector<T>(room), source_(static_cast<T*>(source)), count_(source ? count : 0) {
    std::copy_n(source_, count_, this->begin());
  }
  ~Padded() { std::copy_n(this->begin(), count_, source_); }

 private:
  T* const source_;
  const int64_t count_;
};

template <class T>
class Trainer {
 public:
  using V = Vec<T>;
  static constexpr int kColumns = Panels<T>::kColumns;

  Trainer(const RbmTraining& args, int threads)
      : a(args),
        most_chains(round_up(a.chains ? a.chain_count : a.batch, kLanes<T>)),
        most_rows(round_up(a.batch, kLanes<T>) + most_chains),
        // Wide enough for any Panels, and with rows that do not share a cache set.
        pitch(round_up(a.visibles, kColumns) + 16),
        feature_pitch(a.basis ? round_up(a.features, kColumns) + 16 : pitch),
        depth(round_up(a.features, 16)),
        weights(a.features, a.hiddens, depth),
        velocity(a.velocity[0] ? a.features : 0, a.hiddens),
        hidden(most_rows, a.hiddens),
        visible_bias(a.visible_bias, a.visibles, pitch),
        hidden_bias(a.hidden_bias, a.hiddens, weights.width),
        visible_velocity(a.velocity[1], a.visibles, pitch),
        hidden_velocity(a.velocity[2], a.hiddens, weights.width),
        feature_offset(a.feature_offset, a.features, depth),
        hidden_offset(a.hidden_offset, a.hiddens, weights.width),
        visible(most_rows * pitch),
        projected(a.basis ? most_rows * feature_pitch : 0),
        features(a.basis ? projected.data() : visible.data()),
        columns(depth * most_rows),
        states(most_chains * weights.width),
        partial(weights.count * depth * most_chains),
        input(most_chains * feature_pitch),
        drift(weights.count * a.features * kLanes<T>),
        visible_gradient(pitch),
        shares(most_rows),
        by_row(most_rows, a.features),
        by_column(depth, most_rows) {
    // The units that pad the last panel are never on.
    std::fill(hidden_bias.begin() + a.hiddens, hidden_bias.end(), T(-1e30));
    for (int64_t c = 0; a.chains && c < a.chain_count; ++c) {
      std::copy_n(static_cast<T*>(a.chains) + c * a.hiddens, a.hiddens, &states[c * weights.width]);
    }
    if (a.basis) {
      projection.emplace(a.visibles, a.features);
      expansion.emplace(a.features, a.visibles);
      for (int64_t p = 0; p < projection->count; ++p)
        projection->pack_transposed(p, static_cast<const T*>(a.basis));
      for (int64_t p = 0; p < expansion->count; ++p)
        expansion->pack(p, static_cast<const T*>(a.basis));
    }
    for (int t = 0; t < threads; ++t) {
      owns.push_back({{a.kind, a.visibles},
                      {most_chains, kColumns},
                      {a.basis ? most_rows : 0, greater(a.visibles, a.features)}});
    }
  }

  ~Trainer() {
    for (int64_t c = 0; a.chains && c < a.chain_count; ++c) {
      std::copy_n(&states[c * weights.width], a.hiddens, static_cast<T*>(a.chains) + c * a.hiddens);
    }
  }

  void run(const Team& team) {
    [[maybe_unused]] const FlushDenormals flush;
    team.each(weights.count, [&](int64_t p) {
      weights.pack_transposed(p, static_cast<T*>(a.weight));
      if (a.velocity[0]) velocity.pack_transposed(p, static_cast<T*>(a.velocity[0]));
    });
    for (int64_t first = 0; first < a.rows; first += a.batch) {
      const int64_t rows = lesser(a.batch, a.rows - first);
      learn(team, {first, rows, a.chains ? a.chain_count : rows,
                   uint32_t(a.first_update + first / a.batch)});
    }
    team.each(weights.count, [&](int64_t p) {
      weights.unpack_transposed(p, static_cast<T*>(a.weight));
      if (a.velocity[0]) velocity.unpack_transposed(p, static_cast<T*>(a.velocity[0]));
    });
  }

 private:
  // Buffers hold the batch's `rows` of data, and then its chains.
  struct Batch {
    int64_t first, rows, chains;
    uint32_t update;

    int64_t all() const { return rows + chains; }
    int64_t blocks() const { return ceil_div(chains, kLanes<T>); }
  };
  struct Own {
    LayerDraw<T> draw;
    Feedback<T> feedback;
    ActiveUnits<T> active;
  };

  void learn(const Team& team, const Batch& b) {
    Own& own = owns[team.member];
    if (team.member == 0) weigh(b);
    team.range(b.rows, [&](int64_t begin, int64_t end) { read_data(own, b, begin, end); });
    team.wait();
    for (uint32_t step = 0; step < a.steps; ++step) {
      team.each(weights.count, [&](int64_t p) {
        if (step == 0) infer(p, 0, b.rows);
        if (step > 0) infer(p, b.rows, b.chains);
        if (step > 0 || !a.chains) draw_hidden(p, b, step > 0 ? b.rows : 0, 2 * step);
        own.feedback.multiply(weights.row(p, 0), depth, weights.columns(p), &states[p * kColumns],
                              weights.width, b.blocks(),
                              partial.vectors() + p * depth * b.blocks());
      });
      team.wait();
      team.each(depth / kLanes<T>, [&](int64_t i) { add_partials(b, i * kLanes<T>); });
      team.wait();
      team.range(b.chains, [&](int64_t begin, int64_t end) {
        draw_visible(own, b, 2 * step + 1, begin, end);
      });
      team.wait();
    }
    team.each(weights.count, [&](int64_t p) {
      infer(p, b.rows, b.chains);
      if (a.chains) draw_hidden(p, b, b.rows, 2 * a.steps);
    });
    team.each(depth / kLanes<T>, [&](int64_t i) { list_columns(b, i * kLanes<T>); });
    team.wait();
    team.each(weights.count, [&](int64_t p) { update_panel(b, p); });
    team.range(ceil_div(a.visibles, kLanes<T>),
               [&](int64_t begin, int64_t end) { sum_visible(b, begin, end); });
    team.wait();
    team.range(ceil_div(a.visibles, kLanes<T>), [&](int64_t begin, int64_t end) {
      update_visible_bias(begin * kLanes<T>, lesser(end * kLanes<T>, a.visibles));
    });
  }

  // Each row's share of the gradient. Those of the chains are negative, and cancel the data's.
  void weigh(const Batch& b) {
    total = 0;
    for (int64_t n = 0; n < b.rows; ++n) {
      total += shares[n] =
          (a.row_weights ? static_cast<const T*>(a.row_weights)[b.first + n] : 1) / T(b.rows);
    }
    for (int64_t c = 0; c < b.chains; ++c)
      shares[b.rows + c] = a.chains ? -total / T(b.chains) : -shares[c];
  }

  void read_data(Own& own, const Batch& b, int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      const int64_t row = a.index ? a.index[b.first + n] : b.first + n;
      std::copy_n(static_cast<const T*>(a.data) + row * a.visibles, a.visibles,
                  &visible[n * pitch]);
    }
    list_rows(own, begin, end);
  }

  void list_rows(Own& own, int64_t begin, int64_t end) {
    if (a.basis) {
      projection->multiply(&visible[begin * pitch], pitch, end - begin, own.active,
                           features + begin * feature_pitch, feature_pitch);
    }
    for (int64_t n = begin; n < end; ++n) by_row.find(n, features + n * feature_pitch, a.features);
  }

  // Leaves the hidden units' 1 / p in rows [first, first + count) of `hidden`.
  void infer(int64_t p, int64_t first, int64_t count) {
    V* const to = reinterpret_cast<V*>(hidden.row(p, 0));
    const int wide = weights.columns(p) / kLanes<T>;
    weights.multiply_panel(p, a.features, features, feature_pitch, by_row, first, first + count,
                           [&](int64_t n, int k, V sum) { to[n * wide + k] = sum; });
    for (int64_t n = first; n < first + count; ++n) {
      for (int k = 0; k < wide; ++k) {
        to[n * wide + k] =
            odds_against<T>(to[n * wide + k] + load(&hidden_bias[p * kColumns + k * kLanes<T>]));
      }
    }
  }

  void draw_hidden(int64_t p, const Batch& b, int64_t first, uint32_t half_step) {
    float room[kColumns + kPhiloxSpan];
    for (int64_t c = 0; c < b.chains; ++c) {
      const float* const u = Stream{*a.key, uint32_t(c), half_step, b.update}.fill(
          room, p * kColumns, p * kColumns + weights.columns(p));
      for (int j = 0, end = weights.columns(p); j < end; j += kLanes<T>) {
        store(&states[c * weights.width + p * kColumns + j],
              bernoulli<T>(u + j, load(hidden.row(p, first + c) + j)));
      }
    }
  }

  void add_partials(const Batch& b, int64_t i) {
    const int64_t blocks = b.blocks();
    V* const sums = partial.vectors() + i * blocks;
    for (int64_t block = 0; block < blocks; ++block) {
      V square[kLanes<T>] = {};
      for (int64_t p = 0; p < weights.count; ++p) {
        REGDEEP_UNROLL for (int l = 0; l < kLanes<T>; ++l) square[l] +=
            sums[(p * depth + l) * blocks + block];
      }
      transpose<T>(square);
      REGDEEP_UNROLL for (int l = 0; l < kLanes<T>; ++l)
          store(&input[(block * kLanes<T> + l) * feature_pitch + i], square[l]);
    }
  }

  void draw_visible(Own& own, const Batch& b, uint32_t half_step, int64_t begin, int64_t end) {
    T* const to = &visible[b.rows * pitch];
    if (a.basis) {
      expansion->multiply(&input[begin * feature_pitch], feature_pitch, end - begin, own.active,
                          to + begin * pitch, pitch);
    }
    for (int64_t c = begin; c < end; ++c) {
      own.draw((a.basis ? to : input.data()) + c * pitch, visible_bias.data(),
               {*a.key, uint32_t(c), half_step, b.update}, to + c * pitch);
    }
    list_rows(own, b.rows + begin, b.rows + end);
  }

  void list_columns(const Batch& b, int64_t first) {
    for (int64_t n = 0; n < b.all(); n += kLanes<T>) {
      transpose_block(features + n * feature_pitch + first, feature_pitch,
                      &columns[first * most_rows + n], most_rows);
    }
    for (int64_t i = first; i < first + kLanes<T>; ++i)
      by_column.find(i, &columns[i * most_rows], b.all());
    if (!a.feature_offset || total == 0) return;
    V mean = {};
    for (int64_t n = 0; n < b.rows; ++n)
      mean += load(features + n * feature_pitch + first) * shares[n];
    store(&feature_offset[first], follow(load(&feature_offset[first]), mean / total));
  }

  V follow(V offset, V mean) const { return offset + T(a.offset_rate) * (mean - offset); }

  // Turns 1 / p into each row's term of the hidden gradient, and leaves their sums in `change`.
  template <int kWide>
  void weigh_hidden(const Batch& b, int64_t p, V* change) {
    V real[kWide], mean[kWide] = {}, centre[kWide], sum[kWide] = {}, lane = {};
    for (int l = 0; l < kLanes<T>; ++l) lane[l] = l;
    for (int k = 0; k < kWide; ++k)
      real[k] = lane < T(a.hiddens - p * kColumns - k * kLanes<T>) ? splat<T>(1) : V{};
    V* const rows = reinterpret_cast<V*>(hidden.row(p, 0));
    for (int64_t n = 0; n < b.rows; ++n) {
      const T share = shares[n];
      REGDEEP_UNROLL for (int k = 0; k < kWide; ++k) {
        mean[k] += (rows[n * kWide + k] = real[k] / rows[n * kWide + k]) * share;
      }
    }
    V pushed[kWide];
    for (int k = 0; k < kWide; ++k) {
      T* const offset = &hidden_offset[p * kColumns + k * kLanes<T>];
      if (total != 0 && a.hidden_offset) store(offset, follow(load(offset), mean[k] / total));
      pushed[k] = centre[k] = load(offset);
      if (total != 0)
        pushed[k] -= real[k] * T(a.sparsity_cost) * (T(a.sparsity_target) - mean[k] / total);
    }
    for (int64_t n = 0; n < b.all(); ++n) {
      const T share = shares[n];
      REGDEEP_UNROLL for (int k = 0; k < kWide; ++k) {
        V& term = rows[n * kWide + k];
        sum[k] += term = (n < b.rows ? term - pushed[k] : real[k] / term - centre[k]) * share;
      }
    }
    std::copy_n(sum, kWide, change);
  }

  void update_panel(const Batch& b, int64_t p) {
    const int wide = weights.columns(p) / kLanes<T>;
    V change[Panels<T>::kVectors], shift[Panels<T>::kVectors] = {};
    hidden.visit_width(p, [&](auto n) { weigh_hidden<n()>(b, p, change); });

    V* const w = reinterpret_cast<V*>(weights.row(p, 0));
    V* const speed = reinterpret_cast<V*>(velocity.row(p, 0));
    const T lr = T(a.lr[0]), momentum = T(a.momentum), decay = T(a.weight_decay);
    const bool centred = a.feature_offset, moving = a.velocity[0];
    const auto sweep = [&](auto finish, bool skip_empty) {
      hidden.multiply_panel(p, b.all(), columns.data(), most_rows, by_column, 0, a.features, finish,
                            skip_empty);
    };
    if (!centred && !moving && decay == 0) {
      sweep([=](int64_t i, int k, V sum) { w[i * wide + k] += lr * sum; }, true);
    } else {
      V* const drifts = drift.vectors() + p * a.features;
      std::fill_n(drifts, centred ? a.features : 0, V{});
      sweep(
          [&](int64_t i, int k, V gradient) {
            if (centred) {
              gradient -= feature_offset[i] * change[k];
              shift[k] += feature_offset[i] * gradient;
              drifts[i] += gradient * load(&hidden_offset[p * kColumns + k * kLanes<T>]);
            }
            gradient -= decay * w[i * wide + k];
            if (moving) gradient = speed[i * wide + k] = momentum * speed[i * wide + k] + gradient;
            w[i * wide + k] += lr * gradient;
          },
          false);
    }
    for (int k = 0; k < wide; ++k) {
      const int64_t j = p * kColumns + k * kLanes<T>;
      store(&hidden_velocity[j], momentum * load(&hidden_velocity[j]) + change[k] - shift[k]);
      store(&hidden_bias[j], load(&hidden_bias[j]) + T(a.lr[2]) * load(&hidden_velocity[j]));
    }
  }

  void sum_visible(const Batch& b, int64_t begin, int64_t end) {
    V* const sums = visible_gradient.vectors();
    std::fill(sums + begin, sums + end, V{});
    for (int64_t n = 0; n < b.all(); ++n) {
      const T share = shares[n];
      for (int64_t i = begin; i < end; ++i)
        sums[i] += load(&visible[n * pitch + i * kLanes<T>]) * share;
    }
  }

  void update_visible_bias(int64_t begin, int64_t end) {
    T* const gradient = visible_gradient.data();
    for (int64_t i = a.basis ? 0 : begin; a.feature_offset && i < (a.basis ? a.features : end);
         ++i) {
      V lanes = {};
      for (int64_t p = 0; p < weights.count; ++p) lanes += drift.vectors()[p * a.features + i];
      const T sum = lane_sum<T>(lanes);
      if (!a.basis) gradient[i] -= sum;
      for (int64_t v = begin; a.basis && v < end; v += kLanes<T>) {
        store(gradient + v,
              load(gradient + v) - sum * load(expansion->row(v / kColumns, i) + v % kColumns));
      }
    }
    for (int64_t v = begin; v < end; v += kLanes<T>) {
      store(&visible_velocity[v], T(a.momentum) * load(&visible_velocity[v]) + load(gradient + v));
      store(&visible_bias[v], load(&visible_bias[v]) + T(a.lr[1]) * load(&visible_velocity[v]));
    }
  }

  const RbmTraining& a;
  const int64_t most_chains, most_rows, pitch, feature_pitch, depth;
  Panels<T> weights, velocity, hidden;
  std::optional<Panels<T>> projection, expansion;
  Padded<T> visible_bias, hidden_bias, visible_velocity, hidden_velocity, feature_offset,
      hidden_offset;
  Zeros<T> visible, projected;  // (rows, visibles) and its product with the basis
  T* const features;            // whichever of those the weights act on
  Zeros<T> columns;             // the transpose of `features`
  Zeros<T> states;              // (chains, hiddens)
  Zeros<T> partial, input;      // each panel's input to the features, and their sum
  Zeros<T> drift;               // for each panel and feature, lanes of gradient . hidden_offset
  Zeros<T> visible_gradient;
  std::vector<T> shares;
  T total = 0;
  ActiveUnits<T> by_row, by_column;
  std::vector<Own> owns;
};

}  // namespace

void train_rbm(const RbmTraining& args, const Context& context) {
  const bool little = double(args.features + 64) * args.hiddens * args.batch < 1 << 19;
  const int threads = little ? 1 : context.threads;
  visit_math(args.dtype, [&](auto t) {
    Trainer<decltype(t)> trainer(args, threads);
    parallel_team(threads, [&](const Team& team) { trainer.run(team); });
  });
}

}  // namespace regdeep::REGDEEP_ISA
