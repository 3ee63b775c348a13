// Picks each token's experts and their mixing weights, a tile of tokens at a time.
#pragma once

#include "moe_fuse_candidates.h"

namespace moe_fuse {

enum class Scoring : uint32_t { kSoftmax, kSigmoid, kNone };

// op_host/moe_fuse_router.cpp sizes a tile from the buffers that this class and its members take.
template <typename T>
class Router {
 public:
  __aicore__ inline Router(const MoeFuseRouterTiling& tiling, GM_ADDR logits, GM_ADDR mix, GM_ADDR ids)
      : tiling_(tiling),
        logits_(Global<T>(logits)),
        mix_(Global<float>(mix)),
        ids_(Global<int32_t>(ids)),
        lanes_(tiling.tile_tokens * SortPitch(tiling.experts)),
        choice_pitch_(RoundUp(tiling.k, kBlockLanes)),
        scores_(NewBuffer<float>(lanes_)),
        keys_(NewBuffer<float>(lanes_)),
        bias_(NewBuffer<float>(lanes_)),
        spare_(NewBuffer<float>(lanes_)),
        picked_(NewBuffer<int32_t>(tiling.tile_tokens * choice_pitch_)),
        sorter_(lanes_),
        row_math_(tiling.tile_tokens),
        group_limit_(tiling, sorter_, spare_) {
    InitQueue<T>(logit_queue_, lanes_);
    InitQueue<float>(mix_queue_, tiling.tile_tokens * choice_pitch_);
    InitQueue<int32_t>(id_queue_, tiling.tile_tokens * choice_pitch_);
    experts_.Init(tiling.tile_tokens, tiling.experts, sorter_, spare_);
    if (LimitsGroups()) {
      group_limit_.Init(experts_.Rows(tiling.tile_tokens));
    }
  }

  __aicore__ inline void Run(Range tokens, GM_ADDR selection_bias, GM_ADDR expert_scale) {
    if (tiling_.has_bias) {
      LoadForEachToken(bias_, selection_bias);
    }
    if (tiling_.has_expert_scale) {
      factors_ = NewBuffer<float>(lanes_);
      LoadForEachToken(factors_, expert_scale);
    }
    RequestLogits(tokens.begin, tokens.end);
    for (uint64_t token = tokens.begin; token < tokens.end; token += tiling_.tile_tokens) {
      const Extent tile = TileAt(token, tokens.end);
      ReceiveLogits(tile);
      // The next tile arrives during this one's sort, which holds up the scalar pipe and with it any later request.
      RequestLogits(token + tiling_.tile_tokens, tokens.end);
      ScoreAndKey(tile);
      sorter_.Descending(picked_, choice_pitch_, keys_, sorter_.Positions(), tile);
      const Extent choices = {tile.rows, tiling_.k, choice_pitch_};
      WriteIds(token, choices);
      WriteMix(token, choices);
    }
  }

 private:
  using OutputQueue = TQue<TPosition::VECOUT, 1>;

  __aicore__ inline bool LimitsGroups() const { return tiling_.kept_groups < tiling_.groups; }

  __aicore__ inline Extent TileAt(uint64_t token, uint32_t end) const {
    return experts_.Rows(Smaller(tiling_.tile_tokens, end - token));
  }

  __aicore__ inline void LoadForEachToken(const LocalTensor<float>& table, GM_ADDR by_expert) {
    Load(table, Global<float>(by_expert), OneRow(tiling_.experts));
    Await<HardEvent::MTE2_V>();
    RepeatFirstRow(table, experts_.Rows(tiling_.tile_tokens), 0.0f);
  }

  __aicore__ inline void RequestLogits(uint64_t token, uint32_t end) {
    if (token < end) {
      const LocalTensor<T> logits = logit_queue_.AllocTensor<T>();
      Load(logits, logits_[token * tiling_.experts], TileAt(token, end));
      logit_queue_.EnQue(logits);
    }
  }

  __aicore__ inline void ReceiveLogits(const Extent& tile) {
    LocalTensor<T> logits = logit_queue_.DeQue<T>();
    Convert(scores_, logits, tile.Lanes());
    logit_queue_.FreeTensor(logits);
  }

  // From the logits in scores_.
  __aicore__ inline void ScoreAndKey(const Extent& tile) {
    if (tiling_.selects_on_logits) {
      KeyFromScores(tile);
      Score(tile);
    } else {
      Score(tile);
      KeyFromScores(tile);
    }
  }

  __aicore__ inline void Score(const Extent& tile) {
    switch (static_cast<Scoring>(tiling_.scoring)) {
      case Scoring::kSoftmax:
        return row_math_.Softmax(scores_, tile);
      case Scoring::kSigmoid:
        return ApplySigmoid(scores_, spare_, tile.Lanes());
      case Scoring::kNone:
        return;
    }
  }

  __aicore__ inline void KeyFromScores(const Extent& tile) {
    Adds(keys_, scores_, 0.0f, tile.Lanes());  // Turns -0 into 0, so that the two tie however the sort compares.
    PipeBarrier<PIPE_V>();
    if (tiling_.has_bias) {
      Add(keys_, keys_, bias_, tile.Lanes());
      PipeBarrier<PIPE_V>();
    }
    experts_.Clean(keys_, tile.rows);
    if (LimitsGroups()) {
      group_limit_.Apply(keys_, tile);
      experts_.Clean(keys_, tile.rows);  // The last group's mask reaches the padding.
    }
  }

  __aicore__ inline void WriteIds(uint64_t token, const Extent& choices) {
    const LocalTensor<int32_t> ids = id_queue_.AllocTensor<int32_t>();
    sorter_.Look(ids, experts_.Columns(), picked_, choices.Lanes());
    Send(id_queue_, ids, ids_[token * tiling_.k], choices);
  }

  __aicore__ inline void WriteMix(uint64_t token, const Extent& choices) {
    const LocalTensor<float> mix = mix_queue_.AllocTensor<float>();
    sorter_.Look(mix, scores_, picked_, choices.Lanes());
    if (tiling_.normalize) {
      row_math_.Normalize(mix, choices, FloatFromBits(tiling_.epsilon_bits), FloatFromBits(tiling_.min_sum_bits));
    }
    Muls(mix, mix, FloatFromBits(tiling_.scale_bits), choices.Lanes());
    if (tiling_.has_expert_scale) {
      sorter_.Look(spare_, factors_, picked_, choices.Lanes());
      Mul(mix, mix, spare_, choices.Lanes());
    }
    Send(mix_queue_, mix, mix_[token * tiling_.k], choices);
  }

  template <typename U>
  __aicore__ inline void Send(OutputQueue& queue, const LocalTensor<U>& values, const GlobalTensor<U>& to,
                              const Extent& choices) {
    queue.EnQue(values);
    LocalTensor<U> ready = queue.DeQue<U>();
    Store(to, ready, choices);
    queue.FreeTensor(ready);
  }

  const MoeFuseRouterTiling& tiling_;
  GlobalTensor<T> logits_;
  GlobalTensor<float> mix_;
  GlobalTensor<int32_t> ids_;
  uint32_t lanes_;
  uint32_t choice_pitch_;
  LocalTensor<float> scores_, keys_, bias_, factors_, spare_;
  LocalTensor<int32_t> picked_;  // The lanes of each token's best keys.
  Sorter sorter_;
  RowMath row_math_;
  Candidates experts_;
  GroupLimit group_limit_;
  TQue<TPosition::VECIN, 1> logit_queue_;
  OutputQueue mix_queue_, id_queue_;
};

}  // namespace moe_fuse
