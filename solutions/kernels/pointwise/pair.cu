// Two pointwise layers of 16 bits in channels last, as in an MLP. What lies between them stays in registers.
//
// A block keeps both layers' weights in shared memory. Its warpgroups then take tiles of 64 cells and never meet, so
// that one's chain runs beside another's products. A warpgroup makes kSlab hidden channels at a time, runs the first
// chain on them, and adds their products to the target's sums.
//
// Of each span of 32 channels, a thread has one vector of two cells: in the source, in between and in the target. The
// weights are reordered to match, so cells go straight from memory into fragments and back. KG_WEIGHTS is the
// place of the second layer's weights among the chains' tensors.
#include "kernels/primitives/pass.cuh"

using plan::kSlab;
using plan::kSources, plan::kHidden, plan::kTargets;  // Channels.
using plan::kWarpgroups;

#include "epilogue/visitor.cuh"
#include "kernels/primitives/warpgroup.cuh"

namespace {

constexpr int kSpan = 32, kCells = 64, kThreads = 128 * kWarpgroups;
constexpr int kPaddedSources = ceil_div(kSources, kSpan) * kSpan, kPaddedHidden = ceil_div(kHidden, kSlab) * kSlab;
constexpr int kPaddedTargets = ceil_div(kTargets, kSpan) * kSpan;
constexpr int kFirstVectors = kPaddedSources / 8 * kPaddedHidden, kSecondVectors = kPaddedHidden / 8 * kPaddedTargets;
constexpr int kSharedBytes = 16 * (kFirstVectors + kSecondVectors) + 4 * kPaddedHidden;

using Vector = Packed<T, 8>;

template <int N>
using ProductOf = std::conditional_t<kHasWgmma, WarpgroupProduct<T, N>, WarpProduct<T, N>>;

struct Params {
  const T *source, *weight;
  T* target;
  Visitor visitor;
  int cells;
  Divisor positions;
};

// The first channel of the thread's vector in a span.
__device__ __forceinline__ int own_channel(int span) { return span * kSpan + threadIdx.x % 4 * 8; }

// The thread's values of kCount channels, as the sums of a product lie.
template <int kCount>
struct Values {
  static constexpr int kSpans = kCount / kSpan;
  float sums[kCount / 2];

  __device__ __forceinline__ float& at(int cell, int j) { return sums[j / 2 * 4 + cell * 2 + j % 2]; }

  __device__ __forceinline__ Vector rounded(int cell, int span) {
    float own[8];
#pragma unroll
    for (int e = 0; e < 8; ++e) own[e] = at(cell, 8 * span + e);
    return Vector::round(own);
  }

  // They start at channel `first` of kChannels.
  template <Moment kMoment, int kChannels>
  __device__ __forceinline__ void visit(const Visitor& visitor, const Cell (&cells)[2], int first = 0) {
    const auto channel = [&](int j) KG_INLINE {
      const int own = first + own_channel(j / 8);
      return Channel::of(own + j % 8, kChannels % kCount == 0 || own < kChannels);
    };
    visitor.visit<TileShape<2, kCount / 4, true, 1, 8>, kMoment>(
        [&](int i) KG_INLINE { return cells[i]; }, channel, [&](int i, int j) KG_INLINE -> float& { return at(i, j); });
  }

  // Calls `action(product, sums, first column)` for each of the widest pieces that one product can take.
  template <int kFirst = 0, class Action>
  __device__ __forceinline__ void each_piece(Action action) {
    constexpr int kLeft = kCount - kFirst, kPiece = kLeft <= kWidestProduct ? kLeft : 128;
    action(ProductOf<kPiece>(), reinterpret_cast<float (&)[kPiece / 2]>(sums[kFirst / 2]), kFirst);
    if constexpr (kPiece < kLeft) each_piece<kFirst + kPiece>(action);
  }

  // `weights` starts at the first of the columns, of which `stage` has laid kColumns out.
  template <int kColumns, int kSteps>
  __device__ __forceinline__ void add(uint32_t (&rows)[kSteps][4], const uint4* weights) {
    const auto pin = [](auto product, auto& own, int) KG_INLINE { product.pin(own); };
    each_piece(pin);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) ProductOf<8>::pin_held(rows[step]);
    ProductOf<8>::begin();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      each_piece([&](auto product, auto& own, int first) KG_INLINE {
        product.multiply_held(own, rows[step], Operand<8, kColumns>{weights + 2 * step * kColumns + first});
      });
    ProductOf<8>::commit();
    ProductOf<8>::await();
    each_piece(pin);
  }
};

// Makes a cell's vector its part of the two fragments of a span.
__device__ __forceinline__ void hold(uint32_t (*rows)[4], int cell, const Vector& vector) {
#pragma unroll
  for (int word = 0; word < 4; ++word) rows[word / 2][word % 2 * 2 + cell] = vector.word[word];
}

// Lays a matrix of kMade by kTaken weights out as [vector of depth][column], padded with zeros. Within a span, both the
// words of depth and the pairs of columns form a square of 4 by 4, which is transposed.
template <int kMade, int kTaken, int kColumns, int kDepth>
__device__ __forceinline__ void stage(uint4* shared, const T* weights) {
#pragma unroll 2
  for (int index = threadIdx.x; index < kColumns * kDepth / kSpan; index += kThreads) {
    const int column = index % kColumns, span = index / kColumns;
    const int made = column / kSpan * kSpan + column % 8 / 2 * 8 + column % kSpan / 8 * 2 + column % 2;
    Vector own[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (const int taken = span * kSpan + 8 * i; made < kMade && taken < kTaken)
        own[i] = Vector::load(weights + made * kTaken + taken);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      shared[(4 * span + i) * kColumns + column] =
          make_uint4(own[0].word[i], own[1].word[i], own[2].word[i], own[3].word[i]);
  }
}

__device__ __forceinline__ void bring_into_l2(const T* vector) {
#ifndef KG_EMULATED
  asm volatile("prefetch.global.L2 [%0];" ::"l"(vector));
#endif
}

// A cell past the end stands for the last.
struct OwnCells {
  int rows[2];
  Cell cells[2];

  __device__ __forceinline__ OwnCells(const Params& p, int tile) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = tile * kCells + threadIdx.x / 32 % 4 * 16 + 8 * i + threadIdx.x % 32 / 4;
      int n = rows[i] = min(row, p.cells - 1);
      const int position = p.positions.peel(n);
      cells[i] = {n, position, row < p.cells};
    }
  }

  // Calls `action(cell, span, offset)` for each of the thread's vectors in a tensor of kChannels.
  template <int kChannels, class Action>
  __device__ __forceinline__ void each_vector(Action action) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
#pragma unroll
      for (int span = 0; span < ceil_div(kChannels, kSpan); ++span)
        if (kChannels % kSpan == 0 || own_channel(span) < kChannels)
          action(i, span, int64_t(rows[i]) * kChannels + own_channel(span));
  }
};

__device__ __forceinline__ void load(const Params& p, const OwnCells& own, uint32_t (&rows)[kPaddedSources / 16][4]) {
  Vector vectors[2][kPaddedSources / kSpan] = {};
  own.each_vector<kSources>([&](int i, int span, int64_t offset)
                                KG_INLINE { vectors[i][span] = load_unchanging<T, 8>(p.source + offset); });
#pragma unroll
  for (int span = 0; span < kPaddedSources / kSpan; ++span) {
    Values<kSpan> values;
#pragma unroll
    for (int k = 0; k < 16; ++k) values.at(k / 8, k % 8) = element_of<T>(vectors[k / 8][span].word, k % 8);
    values.visit<Moment::kEntering, kSources>(p.visitor, own.cells, span * kSpan);
#pragma unroll
    for (int i = 0; i < 2; ++i) hold(rows + 2 * span, i, Fused::kPrologue ? values.rounded(i, 0) : vectors[i][span]);
  }
}

__device__ __forceinline__ void run(const Params& p, const OwnCells& own, const uint4* shared, const float* bias) {
  uint32_t source[kPaddedSources / 16][4];
  load(p, own, source);
  Values<kPaddedTargets> target = {};
  target.visit<Moment::kAhead, kTargets>(p.visitor, own.cells);
#pragma unroll 1
  for (int first = 0; first < kPaddedHidden; first += kSlab) {
    Values<kSlab> hidden;
#pragma unroll
    for (int j = 0; j < kSlab / 4; ++j) hidden.at(0, j) = hidden.at(1, j) = bias[first + own_channel(j / 8) + j % 8];
    hidden.add<kPaddedHidden>(source, shared + first);
    hidden.visit<Moment::kSummed, kHidden>(p.visitor, own.cells, first);
    uint32_t rows[kSlab / 16][4];
#pragma unroll
    for (int k = 0; k < 2 * hidden.kSpans; ++k) {
      // The zero weights of the padding would make NaN of an infinity.
      const bool real = kHidden % kSlab == 0 || first + own_channel(k / 2) < kHidden;
      hold(rows + k / 2 * 2, k % 2, real ? hidden.rounded(k % 2, k / 2) : Vector{});
    }
    target.add<kPaddedTargets>(rows, shared + kFirstVectors + first / 8 * kPaddedTargets);
  }
  target.visit<Moment::kPooled, kTargets>(p.visitor, own.cells);
  if constexpr (Fused::kStores)
    own.each_vector<kTargets>([&](int i, int span, int64_t offset) KG_INLINE {
      store_if(own.cells[i].real, target.rounded(i, span), p.target + offset);
    });
}

__global__ void __launch_bounds__(kThreads, 1) pointwise_pair(const Params p) {
  extern __shared__ __align__(1024) uint4 shared[];
  float* const bias = reinterpret_cast<float*>(shared + kFirstVectors + kSecondVectors);
  const T* const second = static_cast<const T*>(p.visitor.further.tensors[KG_WEIGHTS].data);
  stage<kHidden, kSources, kPaddedHidden, kPaddedSources>(shared, p.weight);
  stage<kTargets, kHidden, kPaddedTargets, kPaddedHidden>(shared + kFirstVectors, second);
  for (int c = threadIdx.x; c < kPaddedHidden; c += kThreads) bias[c] = p.visitor.start<kHidden>(0, c, c < kHidden);
  ProductOf<8>::publish();
  __syncthreads();

  // The shuffle tells the compiler that the loop is the same across a warp.
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0), step = kWarpgroups * gridDim.x;
  for (int tile = warpgroup * gridDim.x + blockIdx.x; tile < ceil_div(p.cells, kCells); tile += step) {
    OwnCells(p, tile + step).each_vector<kSources>([&](int, int, int64_t offset) KG_INLINE {
      bring_into_l2(p.source + offset);
    });
    run(p, OwnCells(p, tile), shared, bias);
  }
}

}  // namespace

KG_LAUNCHER launch(const Call* call, const void*, const Operands* o, cudaStream_t stream) {
  const Extent size = call->source.size;
  const int positions = size.d * size.h * size.w, cells = size.n * positions;
  const Params params{o->source, o->weight, o->target, Visitor::of(call, o), cells, Divisor(positions)};
  const int blocks = std::min<int>(ceil_div(cells, kCells), call->multiprocessors);
  start<pointwise_pair>(blocks, kThreads, kSharedBytes, stream, params);
  return launch_error();
}
