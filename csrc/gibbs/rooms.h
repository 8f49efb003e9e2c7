// How the CUDA kernels of an RBM divide their workspace and their shared memory.
#pragma once

#include "gibbs/entries.h"

namespace regdeep {

// A block runs two whole chains. A thread reads 16 bytes of kChainRows weight rows at a time.
constexpr int kChainThreads = 512, kChainRows = 8;

// The workspace holds W and then its transpose. Each has rows of whole 16-byte packs, and ends in
// a row of zeros. The offsets into shared memory are in bytes.
struct ChainRoom {
  int64_t visibles, hiddens, visible_pitch, hidden_pitch;
  int64_t list, states, masks, shared_bytes;

  ChainRoom(int64_t visibles, int64_t hiddens, int64_t element_bytes)
      : visibles(visibles),
        hiddens(hiddens),
        visible_pitch(round_up(visibles, 16 / element_bytes)),
        hidden_pitch(round_up(hiddens, 16 / element_bytes)),
        list(2 * 16 * kChainThreads),
        states(list + 4 * round_up(greater(visibles, hiddens), kChainRows)),
        masks(states + 2 * element_bytes * (visibles + hiddens + 2)),
        shared_bytes(masks + 4 * ceil_div(greater(visibles, hiddens), 32)) {}
  explicit ChainRoom(const GibbsChain& args)
      : ChainRoom(args.visibles, args.hiddens, args.dtype == DType::kFloat64 ? 8 : 4) {}

  bool fits() const { return shared_bytes <= kSharedBytes; }
  int64_t transposed() const { return (hiddens + 1) * visible_pitch; }
  int64_t elements() const { return transposed() + (visibles + 1) * hidden_pitch; }
};

// No tile of a product is smaller.
constexpr int kLeastTall = 16, kLeastWide = 32;

// Offsets into the workspace of training, in elements.
struct TrainingRoom {
  int64_t elements = 0;
  int64_t hidden;          // (batch + chains, hiddens): p(h | v), and then the gradient's terms
  int64_t states;          // (chains, hiddens)
  int64_t visible;         // (chains, visibles)
  int64_t data_features;   // (rows, features), with a basis
  int64_t chain_features;  // (chains, features), with a basis
  int64_t hidden_change, visible_change;  // the biases' gradients before centring
  int64_t shifts, drifts;  // each tile's part of  gradient feature_offset  and of its counterpart

  explicit TrainingRoom(const RbmTraining& a) {
    const auto take = [&](int64_t count) { return (elements += count) - count; };
    const int64_t chains = a.chain_count ? a.chain_count : a.batch;
    hidden = take((a.batch + chains) * a.hiddens);
    states = take(a.chains ? 0 : chains * a.hiddens);
    visible = take(chains * a.visibles);
    data_features = take(a.basis ? a.rows * a.features : 0);
    chain_features = take(a.basis ? chains * a.features : 0);
    hidden_change = take(a.hiddens);
    visible_change = take(a.visibles);
    shifts = take(a.feature_offset ? ceil_div(a.features, kLeastWide) * a.hiddens : 0);
    drifts = take(a.feature_offset ? ceil_div(a.hiddens, kLeastTall) * a.features : 0);
  }
};

// The same for training on stored entries alone.
struct EntryRoom {
  int64_t elements = 0;
  int64_t weight, pending;  // (visibles, hiddens); the second only if the update is deferred
  int64_t bias_pending;     // (visibles)
  int64_t stamps;           // (sites) 32-bit integers: the batches that a site has caught up with
  int64_t hidden, states;   // as in TrainingRoom
  int64_t inputs, drawn;    // (entries, categories), and the chains' value at each entry

  explicit EntryRoom(const RbmTraining& a) {
    const auto take = [&](int64_t count) { return (elements += count) - count; };
    weight = take(a.visibles * a.hiddens);
    pending = take(defers(a) ? a.visibles * a.hiddens : 0);
    bias_pending = take(a.visibles);
    stamps = take(a.visibles / a.kind.categories);
    hidden = take(2 * a.batch * a.hiddens);
    states = take(a.chains ? 0 : a.batch * a.hiddens);
    inputs = take(a.sparse.entries * a.kind.categories);
    drawn = take(a.sparse.entries);
  }
};

}  // namespace regdeep
