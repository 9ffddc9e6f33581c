// The stages of gemm.cu that come through tensor maps: the weights as they lie in channels last, and the source's tile.
#pragma once

#include "kernels/dense/staged/filters.cuh"

namespace {

// A lane's adjacent channels. The later axes of the weights' map put the columns in the order of `channel_of`.
constexpr int kAdjacent = kTargetLast && kStore > 2 ? kStore : 2;
constexpr int kFilter = D::kSize * H::kSize * W::kSize * kSourceChannels;

bool describe_maps(Params& p, const Call* call, const Operands* o) {
  const Extent size = call->source.size, stride = call->source.stride;
  const int64_t groups = p.groups.value;
  const MapAxis filters[]{
      {kFilter, 1, kSetChunks * kChunk},
      {2, kFilter, 2},
      {4, kAdjacent * int64_t(kFilter), 4},
      {kAdjacent / 2, 2 * int64_t(kFilter), kAdjacent / 2},
      {groups * kTargetChannels / (4 * kAdjacent), 4 * kAdjacent * int64_t(kFilter), kColumns / (4 * kAdjacent)}};
  const MapAxis points[]{{(groups - 1) * Rows::kPitch + Rows::kChannels, 1, Rows::kAcross * kChunk},
                         {size.w, stride.w, Rows::kRowPitch, Rows::kInterleave * Rows::kStepW},
                         {size.h, stride.h, Rows::kRows, Rows::kRows > 1 ? Rows::kStepH : 1},
                         {size.d, stride.d, Rows::kPlanes, Rows::kPlanes > 1 ? Rows::kStepD : 1},
                         {size.n, stride.n, 1}};
  return (!kMapsFilters || p.filter_map.describe(o->weight, filters, true)) &&
         (!kMapsSource || p.source_map.describe(o->source, points, !Fused::kPrologue));
}

// One thread's work. A box holds one tap's set of chunks.
__device__ __forceinline__ void map_filters(const Params& p, const Ring& ring, const Item& item, Place taps, int slab) {
  const int first = (item.group * kTargetChannels + item.column_block * kColumns) / (4 * kAdjacent);
#pragma unroll 9
  for (unsigned set = 0; set < kWeightVectors / (kSetChunks * kColumns); ++set) {
    const Place tap = tap_at(taps, set / kSets / Along::kTaps, set / kSets % Along::kTaps);
    const int channel = (slab * Rows::kChunks + set % kSets * kSetChunks) * kChunk;
    p.filter_map.copy<kSetChunks>(
        ring.stage() + set * kSetChunks * kColumns, ring.full(),
        {((tap.d * H::kSize + tap.h) * W::kSize + tap.w) * kSourceChannels + channel, 0, 0, 0, first});
  }
  ring.full().arrive_expecting(kWeightVectors);
}

// The same. A box holds one set of chunks at every kInterleave-th point.
__device__ __forceinline__ void map_points(const Params& p, uint4* tile, Barrier& landed, const Item& item, Place at,
                                           int slab) {
  const int first = item.group * Rows::kPitch + slab * Rows::kChunks * kChunk;
#pragma unroll
  for (int chunk = 0; chunk < Rows::kChunks; chunk += Rows::kAcross)
#pragma unroll
    for (int point = 0; point < Rows::kInterleave; ++point)
      p.source_map.copy<Rows::kAcross>(tile + Points::at(chunk, 0, 0, point), landed,
                                       {first + chunk * kChunk, at.w + point * Rows::kStepW, at.h, at.d, item.n});
  landed.arrive_expecting(Rows::kChunks * Rows::kInterleave * Rows::kPlanes * Rows::kPlanePitch);
}

}  // namespace
