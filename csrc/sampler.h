// The class sampler: a batch's classes and uniformly drawn others, in ascending order.
//
// Each step is a function of one index, which the CPU runs in a loop and the GPU a thread each.
// Chosen classes are marked in a bitmap, so the work is that of the sample plus a bit a class.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define BOTH __host__ __device__ inline
#else
#define BOTH inline
#endif

namespace fastloss {

constexpr int64_t kWordBits = 32;
constexpr int64_t kChunkWords = 32;   // words that one thread lists
constexpr int64_t kGroupChunks = 256;  // chunks that share a count, which shortens the prefix sums

BOTH int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

BOTH uint64_t mix(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
  return bits ^ (bits >> 31);
}

// Adds to or sets bits in a word that other threads change too, and returns what it held.
template <bool kAdd>
BOTH uint32_t update(uint32_t* word, uint32_t value) {
#ifdef __CUDA_ARCH__
  return kAdd ? atomicAdd(word, value) : atomicOr(word, value);
#else
  const uint32_t before = *word;
  *word = kAdd ? before + value : before | value;
  return before;
#endif
}

BOTH int lowest_bit(uint32_t word) {
#ifdef __CUDA_ARCH__
  return __ffs(word) - 1;
#else
  return __builtin_ctz(word);
#endif
}

// Element `index` of a random permutation of [0, count): a Feistel network on a square that
// holds the range, applied again while the result falls outside it.
BOTH int64_t permuted(int64_t index, int64_t count, uint64_t key) {
  const uint32_t side = 16 + static_cast<uint32_t>(sqrt(static_cast<double>(count)));
  uint32_t row = static_cast<uint32_t>(index) / side, column = static_cast<uint32_t>(index) % side;
  do {
    for (uint64_t round = 0; round < 6; ++round) {
      const uint32_t moved = row + static_cast<uint32_t>((mix(key + (round << 32) + column) >> 32) * side >> 32);
      row = column;
      column = moved >= side ? moved - side : moved;
    }
    index = static_cast<int64_t>(row) * side + column;
  } while (index >= count);
  return index;
}

struct Sampler {
  const int64_t* labels;
  int64_t batch, ignore_index;
  int64_t first_class, classes;  // this rank's block
  int64_t wanted;                // classes to list, unless the batch has more
  const int64_t* state;          // the seed and the step
  uint32_t* scratch;             // of `scratch_words(classes)`
  int64_t* out;                  // padded with -1
  int64_t length;

  BOTH int64_t chunks() const { return ceil_div(classes, kWordBits * kChunkWords); }
  BOTH uint32_t* chunk_counts() const { return scratch + chunks() * kChunkWords; }
  BOTH uint32_t* group_counts() const { return chunk_counts() + chunks(); }
  BOTH uint32_t* listed() const { return group_counts() + ceil_div(chunks(), kGroupChunks); }
  BOTH int64_t scratch_words() const { return chunks() * (kChunkWords + 1) + ceil_div(chunks(), kGroupChunks) + 1; }

  BOTH void mark(int64_t id) const {
    const uint32_t bit = 1u << (id % kWordBits);
    if (update<false>(scratch + id / kWordBits, bit) & bit) return;
    const int64_t chunk = id / (kWordBits * kChunkWords);
    update<true>(chunk_counts() + chunk, 1);
    update<true>(group_counts() + chunk / kGroupChunks, 1);
  }
};

struct Clear {
  static BOTH void run(const Sampler& s, int64_t i) {
    if (i < s.scratch_words()) s.scratch[i] = 0;
    if (i < s.length) s.out[i] = -1;
  }
};

struct MarkLabel {
  static BOTH void run(const Sampler& s, int64_t i) {
    const int64_t label = s.labels[i];
    if (label != s.ignore_index && label >= s.first_class && label - s.first_class < s.classes) {
      s.mark(label - s.first_class);
    }
  }
};

struct ListChunk {
  static BOTH void run(const Sampler& s, int64_t chunk) {
    const int64_t group = chunk / kGroupChunks;
    int64_t place = 0;
    for (int64_t g = 0; g < group; ++g) place += s.group_counts()[g];
    for (int64_t c = group * kGroupChunks; c < chunk; ++c) place += s.chunk_counts()[c];
    for (int64_t word = chunk * kChunkWords; word < (chunk + 1) * kChunkWords; ++word) {
      for (uint32_t bits = s.scratch[word]; bits; bits &= bits - 1) {
        s.out[place++] = word * kWordBits + lowest_bit(bits);
      }
    }
    if (chunk == s.chunks() - 1) *s.listed() = static_cast<uint32_t>(place);
  }
};

// Runs while `out` lists the batch's classes.
struct MarkDrawn {
  static BOTH void run(const Sampler& s, int64_t i) {
    const int64_t own = *s.listed();
    if (i >= s.wanted - own) return;
    const uint64_t key = mix(mix(mix(s.state[0]) + s.state[1]) + s.first_class);
    const int64_t rank = permuted(i, s.classes - own, key);
    // Below out[k] lie out[k] - k other classes, so a search finds how many of the batch's to skip.
    int64_t skipped = 0;
    for (int64_t span = own + 1; span > 1; span -= span / 2) {
      const int64_t k = skipped + span / 2 - 1;
      skipped += (s.out[k] - k <= rank) * (span / 2);
    }
    s.mark(rank + skipped);
  }
};

// `Each::run<Step>(sampler, count)` runs a step for every index below `count`.
template <typename Each>
void sample(const Sampler& s, const Each& each) {
  each.template run<Clear>(s, s.scratch_words() > s.length ? s.scratch_words() : s.length);
  each.template run<MarkLabel>(s, s.batch);
  each.template run<ListChunk>(s, s.chunks());
  each.template run<MarkDrawn>(s, s.wanted);
  each.template run<ListChunk>(s, s.chunks());
}

struct Loop {
  template <typename Step>
  void run(const Sampler s, int64_t count) const {
    for (int64_t i = 0; i < count; ++i) Step::run(s, i);
  }
};

// In sampler.cu, which is built only where there is nvcc.
bool cuda_is_usable();
void sample_on_cuda(const Sampler& sampler, int device, uintptr_t stream);

}  // namespace fastloss
