// Fits work to the chip's cores and buffers, and hands the result to the runtime.
#pragma once

#include "moe_fuse_host.h"
#include "tiling/platform/platform_ascendc.h"

namespace moe_fuse {

inline platform_ascendc::PlatformAscendC Chip(const gert::TilingContext* context) {
  return platform_ascendc::PlatformAscendC(context->GetPlatformInfo());
}

inline int64_t BufferBytes(const gert::TilingContext* context, platform_ascendc::CoreMemType buffer) {
  uint64_t bytes = 0;
  Chip(context).GetCoreMemSize(buffer, bytes);
  return static_cast<int64_t>(bytes);
}

// Select keeps the last 8 KiB of UB for itself, and each of a kernel's buffers is rounded up to 256 bytes.
inline int64_t UsableUbBytes(const gert::TilingContext* context) {
  return BufferBytes(context, platform_ascendc::CoreMemType::UB) - 8 * 1024 - 32 * 256;
}

inline int64_t FirstInputElementBytes(const gert::TilingContext* context) {
  return context->GetInputDesc(0)->GetDataType() == ge::DT_FLOAT ? 4 : 2;
}

inline int64_t VectorCoresFor(const gert::TilingContext* context, int64_t pieces) {
  return Confine(pieces, 1, Chip(context).GetCoreNumAiv());
}

template <typename Tiling>
ge::graphStatus Launch(gert::TilingContext* context, Tiling& tiling, int64_t cores, size_t workspace_bytes = 0) {
  gert::TilingData* raw = context->GetRawTilingData();
  tiling.SaveToBuffer(raw->GetData(), raw->GetCapacity());
  raw->SetDataSize(tiling.GetDataSize());
  context->GetWorkspaceSizes(1)[0] = Chip(context).GetLibApiWorkSpaceSize() + workspace_bytes;
  return context->SetBlockDim(static_cast<uint32_t>(cores));
}

// For the kernels that use op_kernel/moe_fuse_tiles.h. `lane_bytes` is the UB that one element of a tile takes in all.
template <typename Tiling>
ge::graphStatus LaunchOnTiles(gert::TilingContext* context, Tiling& tiling, int64_t rows, int64_t columns,
                              int64_t lane_bytes) {
  constexpr int64_t kPitchUnit = 16;
  constexpr int64_t kFewestLanes = 256;  // Copies shorter than 512 bytes waste the bus.
  constexpr int64_t kTilesPerCore = 4;   // So that loads, arithmetic and stores overlap.
  constexpr int64_t kMostRows = 4095;    // Of one copy.
  const int64_t capacity = UsableUbBytes(context) / lane_bytes / kPitchUnit * kPitchUnit;
  if (!Within(rows, 0, kMaxCount) || !Within(columns, 1, kMaxCount / 8) || capacity == 0) {
    return Refuse(context, "the rows are empty, too long or too many");
  }
  const int64_t even_lanes = rows * columns / (Chip(context).GetCoreNumAiv() * kTilesPerCore);
  const int64_t lanes = std::min(capacity, RoundUp(std::max(even_lanes, kFewestLanes), kPitchUnit));
  const int64_t tile_columns = RoundUp(DivideUp(columns, DivideUp(columns, lanes)), kPitchUnit);
  const int64_t tile_rows = Confine(lanes / tile_columns, 1, kMostRows);
  tiling.set_rows(rows);
  tiling.set_columns(columns);
  tiling.set_tile_rows(tile_rows);
  tiling.set_tile_columns(tile_columns);
  return Launch(context, tiling, VectorCoresFor(context, DivideUp(rows, tile_rows) * DivideUp(columns, tile_columns)));
}

// For the kernels that end in op_kernel/moe_fuse_planner.h, whose cores exchange their counts and wait for each other.
template <typename Tiling>
ge::graphStatus LaunchPlanner(gert::TilingContext* context, Tiling& tiling, int64_t cores, int64_t experts) {
  constexpr uint32_t kAllCoresAtOnce = 1;  // Or two streams could each hold some cores and wait for the rest.
  context->SetScheduleMode(kAllCoresAtOnce);
  return Launch(context, tiling, cores, cores * (experts + 1) * sizeof(int32_t));
}

// The shapes of order, inverse and offsets, from output `first` on.
inline ge::graphStatus InferPlan(gert::InferShapeContext* context, size_t first, int64_t tokens, int64_t k,
                                 int64_t experts) {
  *context->GetOutputShape(first) = gert::Shape({tokens == kUnknown || k == kUnknown ? kUnknown : tokens * k});
  *context->GetOutputShape(first + 1) = gert::Shape({tokens, k});
  *context->GetOutputShape(first + 2) = gert::Shape({experts + 1});
  return ge::GRAPH_SUCCESS;
}

}  // namespace moe_fuse
