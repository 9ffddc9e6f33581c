// The loaders of gemm.cu, which fill each stage with its weights and its tile.
//
// With kMapsSource one thread starts the copies. If there is a prologue, that thread's warp also brings its operands,
// and the other warps run it on each tile that has landed.
#pragma once

#include "kernels/dense/staged/filters.cuh"
#ifdef KG_MAPS
#include "kernels/dense/staged/boxes.cuh"
#include "kernels/dense/staged/entering.cuh"
#endif

namespace {

constexpr bool kEntersInPlace = kMapsSource && Fused::kPrologue;
constexpr int kEnteringThreads = 128 * kLoaders - 32;
// Those that make a stage full.
constexpr int kArrivals = (kPacks ? kPackedArrivals : kMapsFilters) + (kEntersInPlace ? kEnteringThreads
                                                                       : kMapsSource  ? 1
                                                                                      : kTeamThreads);
static_assert(!kMapsSource || kTeams == 1);

// The whole block calls it, before it makes the ring. `landed` has a barrier for each stage.
__device__ __forceinline__ void prepare_loads(const Params& p, Barrier* landed) {
#ifdef KG_MAPS
  if (kMapsSource && threadIdx.x == 32) p.source_map.prefetch();
  if (kMapsFilters && threadIdx.x == 32) p.filter_map.prefetch();
  if (kEntersInPlace && within(threadIdx.x - 64, kStages)) landed[threadIdx.x - 64].reset(1 + 32);
#endif
}

// The team's part.
__device__ __forceinline__ void load_filters(const Params& p, const Ring& ring, const Item& item, int taps, int slab) {
  if constexpr (kCopiesFilters) return copy_filters(ring.stage(), p.weight, item, Place::of_tap_group(taps), slab);
  if (kHasWgmma && Ring::team_thread() > 0) return;
#ifdef KG_MAPS
  if constexpr (kMapsFilters) return map_filters(p, ring, item, Place::of_tap_group(taps), slab);
#endif
  const int stage = ((item.group * kColumnBlocks + item.column_block) * kTapGroups + taps) * kSlabs + slab;
  await_predecessor();
  copy_packed(ring, p.weight + stage * kWeightVectors);
}

// Calls `fill(item, tap group, slab, first point)` for each stage of the thread's team.
template <class Fill>
__device__ __forceinline__ void each_own_stage(const Params& p, Ring& ring, Fill fill) {
  for (int index = blockIdx.x / kSplits; index < p.items; index += gridDim.x) {
    const Item item(p, index);
    item.each_stage(p.source.image, [&](int taps, int slab) {
      if (ring.is_own_turn()) fill(item, taps, slab, first_point(item.cell, Place::of_tap_group(taps)));
      ring.advance();
    });
  }
}

#ifdef KG_MAPS
template <int kCrew = kEnteringThreads>
__device__ __forceinline__ void enter_tiles(const Params& p, Ring& ring, Barrier* landed) {
  if constexpr (kEntersInPlace) {
    Entrant<kCrew> entrant;
    each_own_stage(p, ring, [&](const Item& item, int, int slab, Place at) KG_INLINE {
      if (kTapGroups > 1 || slab == Item::first_slab(0)) entrant.move_to(p.source.image, at);
      ring.await(landed);
      entrant.enter(Points(p.source, item.n, item.group, slab, at), p.visitor, ring.stage() + kWeightVectors);
      ring.publish();
    });
  }
}
#endif

__device__ __forceinline__ void load(const Params& p, Ring& ring, Barrier* landed) {
  if constexpr (!kMapsSource) {
    each_own_stage(p, ring, [&](const Item& item, int taps, int slab, Place at) KG_INLINE {
      const auto await_room = [&] { ring.await_empty(), load_filters(p, ring, item, taps, slab); };
      Points(p.source, item.n, item.group, slab, at).load(ring.stage() + kWeightVectors, await_room, p.visitor);
      Rows::kAsynchronous ? ring.full().arrive_after_copies() : ring.publish();
    });
    await_copies();
#ifdef KG_MAPS
  } else if (Ring::team_thread() < (kEntersInPlace ? 32 : 1)) {
    each_own_stage(p, ring, [&](const Item& item, int taps, int slab, Place at) KG_INLINE {
      uint4* const tile = ring.stage() + kWeightVectors;
      ring.await_empty();
      if constexpr (kEntersInPlace) {
        ProductOf<8>::publish();  // The copies must come after the prologue's earlier writes to this stage.
        fill_stash(Points(p.source, item.n, item.group, slab, at), p.visitor, tile);
        ring.own(landed).arrive_after_copies();
      }
      if (Ring::team_thread() == 0) {
        map_points(p, tile, kEntersInPlace ? ring.own(landed) : ring.full(), item, at, slab);
        load_filters(p, ring, item, taps, slab);
      }
      if constexpr (kEntersInPlace) __syncwarp();
    });
    if constexpr (kEntersInPlace) await_copies();
  } else if (Ring::team_thread() >= 32) {
    enter_tiles(p, ring, landed);
#endif
  }
  if constexpr (kMapsSource) __syncwarp();
  await_predecessor();
}

}  // namespace
