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

constexpr int kRun = 32;  // classes that one thread draws
constexpr int64_t kWordBits = 32;
constexpr int64_t kChunkWords = 32;  // words that one thread lists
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

BOTH uint32_t bit_count(uint32_t word) {  // the builtin is a slow call unless the target is named
  word -= (word >> 1) & 0x55555555u;
  word = (word & 0x33333333u) + ((word >> 2) & 0x33333333u);
  return ((word + (word >> 4)) & 0x0F0F0F0Fu) * 0x01010101u >> 24;
}

// A random permutation of a square of at most 2^30 cells: a Feistel network in 16-bit arithmetic,
// which any processor's vector unit has.
template <int kCells>
BOTH void shuffle(uint16_t* rows, uint16_t* columns, uint16_t side, uint64_t key) {
  for (int round = 0; round < 8; ++round) {
    const uint64_t keys = mix(key + round);
    const uint16_t first = keys, second = keys >> 16, odd = (keys >> 32) | 1;
    for (int i = 0; i < kCells; ++i) {
      uint16_t hash = (columns[i] ^ first) * uint32_t{odd};
      hash = (hash ^ (hash >> 8) ^ second) * 0x88B5u;
      hash = (hash ^ (hash >> 7)) * 0xDB2Du;
      const uint16_t moved = rows[i] + (uint32_t{hash} * side >> 16);
      rows[i] = columns[i];
      columns[i] = moved >= side ? moved - side : moved;
    }
  }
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

  // False if the class was marked already.
  BOTH bool mark(uint32_t id) const {
    const uint32_t bit = 1u << (id % kWordBits);
    return !(update<false>(scratch + id / kWordBits, bit) & bit);
  }
};

struct Clear {
  static BOTH void run(const Sampler& s, int64_t i) {
    s.scratch[i] = 0;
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

struct CountChunk {
  static BOTH void run(const Sampler& s, int64_t chunk) {
    uint32_t count = 0;
    for (int64_t word = 0; word < kChunkWords; ++word) count += bit_count(s.scratch[chunk * kChunkWords + word]);
    update<true>(s.group_counts() + chunk / kGroupChunks, count - s.chunk_counts()[chunk]);
    s.chunk_counts()[chunk] = count;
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
    if (chunk < s.chunks() - 1) return;
    *s.listed() = static_cast<uint32_t>(place);
    for (place = place > s.wanted ? place : s.wanted; place < s.length; ++place) s.out[place] = -1;
  }
};

// Draws a run of distinct numbers below the count of other classes, while `out` lists the batch's.
// A number stands for that class, unless the batch has it: then for one of the others above the range.
struct MarkDrawn {
  // How many of the batch's classes are at most `bound`, each less `slope` times its place.
  static BOTH int64_t search(const Sampler& s, int64_t bound, int64_t slope) {
    int64_t found = 0;
    for (int64_t span = *s.listed() + int64_t{1}; span > 1; span -= span / 2) {
      const int64_t place = found + span / 2 - 1;
      if (s.out[place] - slope * place <= bound) found += span / 2;
    }
    return found;
  }

  static BOTH void run(const Sampler& s, int64_t number) {
    const int64_t first = number * kRun, others = s.classes - *s.listed(), left = s.wanted - *s.listed() - first;
    if (left <= 0) return;
    const uint64_t key = mix(mix(mix(s.state[0]) + s.state[1]) + s.first_class);
    const uint32_t side = ceil_div(ceil(sqrt(static_cast<double>(others))), kRun) * kRun;
    uint16_t rows[kRun], columns[kRun];
    for (int i = 0; i < kRun; ++i) rows[i] = first / side, columns[i] = first % side + i;
    shuffle<kRun>(rows, columns, side, key);
    for (int i = 0; i < kRun && i < left; ++i) {
      while (rows[i] * side + columns[i] >= others) shuffle<1>(rows + i, columns + i, side, key);
      const uint32_t drawn = rows[i] * side + columns[i];
      if (s.mark(drawn)) continue;
      // Below out[k] lie out[k] - k other classes, which turns a rank among those into a class.
      const int64_t rank = others - search(s, drawn, 0);
      s.mark(rank + search(s, rank, 1));
    }
  }
};

// `Each::run<Step>(sampler, count)` runs a step for every index below `count`.
template <typename Each>
void sample(const Sampler& s, const Each& each) {
  each.template run<Clear>(s, s.scratch_words());
  each.template run<MarkLabel>(s, s.batch);
  each.template run<CountChunk>(s, s.chunks());
  each.template run<ListChunk>(s, s.chunks());
  each.template run<MarkDrawn>(s, ceil_div(s.wanted, kRun));
  each.template run<CountChunk>(s, s.chunks());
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
