// Ascend C's comparisons, selection, gather and sort.
#pragma once

#include "api/arithmetic.h"

namespace AscendC {

enum class CMPMODE { LT, EQ };
enum class SELMODE { VSEL_TENSOR_SCALAR_MODE };

template <typename T>
struct MrgSortSrcList {
  MrgSortSrcList(const LocalTensor<T>& a, const LocalTensor<T>& b, const LocalTensor<T>& c, const LocalTensor<T>& d)
      : runs{a, b, c, d} {}

  LocalTensor<T> runs[4];
};

struct MrgSort4Info {
  MrgSort4Info(const uint16_t (&lengths)[4], bool stops_early, uint16_t valid, uint16_t repeats)
      : elementLengths{lengths[0], lengths[1], lengths[2], lengths[3]},
        ifExhaustedSuspension(stops_early),
        validBit(valid),
        repeatTimes(repeats) {}

  uint16_t elementLengths[4];
  bool ifExhaustedSuspension;
  uint16_t validBit, repeatTimes;
};

}  // namespace AscendC

namespace emulator {

// Sets a bit for each lane of `a` that compares so with `other(lane)`.
template <typename T, typename Other>
void CompareLanes(const LocalTensor<uint8_t>& bits, const LocalTensor<T>& a, Other other, AscendC::CMPMODE mode,
                  size_t count) {
  const bool equal = mode == AscendC::CMPMODE::EQ;
  RequireType(kComputesFloats<T> || (kOneOf<T, int32_t> && equal));
  Require(count * sizeof(T) % kRepeatBytes == 0, "a comparison does not cover whole repeats");
  const auto holds = [equal](Wide<T> x, Wide<T> y) { return equal ? x == y : x < y; };
  for (size_t first = 0; first < count; first += 8) {
    Lane<uint8_t> byte = {0};
    for (size_t bit = 0; bit < 8; ++bit) {
      const Lane<bool> result = Apply<bool>(holds, a.Read(first + bit), other(first + bit));
      byte.value |= result.value << bit;
      byte.defined &= result.defined;
    }
    bits.Write(first / 8, byte);
  }
}

constexpr size_t kSortRun = 32;

struct SortPair {
  float key;
  Lane<uint32_t> payload;

  static SortPair Read(const LocalTensor<float>& pairs, size_t index) {
    return {pairs.Read(2 * index).Defined(), pairs.ReinterpretCast<uint32_t>().Read(2 * index + 1)};
  }

  bool operator<(const SortPair& other) const { return key > other.key; }
};

// Largest first, and ties as they stood.
inline void WriteSorted(const LocalTensor<float>& to, std::vector<SortPair> pairs) {
  const auto unordered = [](const SortPair& pair) { return std::isnan(pair.key); };
  Require(std::none_of(pairs.begin(), pairs.end(), unordered), "a NaN is sorted");
  std::stable_sort(pairs.begin(), pairs.end());
  for (size_t i = 0; i < pairs.size(); ++i) {
    to.Write(2 * i, {pairs[i].key});
    to.ReinterpretCast<uint32_t>().Write(2 * i + 1, pairs[i].payload);
  }
}

}  // namespace emulator

namespace AscendC {

template <typename T>
void Compare(const LocalTensor<uint8_t>& bits, const LocalTensor<T>& a, const LocalTensor<T>& b, CMPMODE mode,
             uint32_t count) {
  emulator::Issue("Compare", PIPE_V, bits, a, b);
  emulator::CompareLanes(bits, a, [&](size_t i) { return b.Read(i); }, mode, count);
}

template <typename T>
void CompareScalar(const LocalTensor<uint8_t>& bits, const LocalTensor<T>& a, T b, CMPMODE mode, uint32_t count) {
  emulator::Issue("CompareScalar", PIPE_V, bits, a);
  emulator::CompareLanes(bits, a, [&](size_t) { return emulator::Lane<T>{b}; }, mode, count);
}

template <typename T>
void Select(const LocalTensor<T>& to, const LocalTensor<uint8_t>& bits, const LocalTensor<T>& marked, T unmarked,
            SELMODE, uint32_t count) {
  emulator::Issue("Select", PIPE_V, to, bits, marked);
  emulator::RequireType(emulator::kComputesFloats<T>);
  emulator::RequireSameOrApart(to, marked, count);
  emulator::ThisCore().ub.RequireSpare(8 * 1024);  // It keeps the scalar at the end of UB.
  for (size_t i = 0; i < count; ++i) {
    const emulator::Lane<uint8_t> byte = bits.Read(i / 8);
    const emulator::Lane<T> kept = marked.Read(i);
    const emulator::Lane<T> chosen = (byte.value >> i % 8) & 1 ? kept : emulator::Lane<T>{unmarked};
    to.Write(i, {chosen.value, chosen.defined && byte.defined});
  }
}

template <typename T>
void Gather(const LocalTensor<T>& to, const LocalTensor<T>& from, const LocalTensor<uint32_t>& offsets, uint32_t base,
            uint32_t count) {
  emulator::Issue("Gather", PIPE_V, to, from, offsets);
  emulator::RequireType(sizeof(T) == 2 || sizeof(T) == 4);
  emulator::RequireRepeats(count * sizeof(T) / emulator::kRepeatBytes);
  for (size_t i = 0; i < count; ++i) {
    const size_t offset = size_t{base} + offsets.Read(i).Defined();
    emulator::Require(offset % sizeof(T) == 0, "an operand in UB is misaligned");
    emulator::RequireApart(to, count, from[offset / sizeof(T)], 1);
    to.Write(i, from.Read(offset / sizeof(T)));
  }
}

inline void Sort32(const LocalTensor<float>& to, const LocalTensor<float>& keys, const LocalTensor<uint32_t>& payloads,
                   int32_t repeats) {
  using emulator::kSortRun;
  emulator::ThisCore().Issue("Sort32", PIPE_V);
  emulator::RequireAligned(2 * kSortRun * sizeof(float), to);
  emulator::RequireAligned(kSortRun * sizeof(float), keys, payloads);
  emulator::RequireRepeats(repeats);
  const size_t count = repeats * kSortRun;
  emulator::RequireApart(to, 2 * count, keys, count);
  emulator::RequireApart(to, 2 * count, payloads, count);
  for (size_t first = 0; first < count; first += kSortRun) {
    std::vector<emulator::SortPair> pairs;
    for (size_t i = first; i < first + kSortRun; ++i) {
      pairs.push_back({keys.Read(i).Defined(), payloads.Read(i)});
    }
    emulator::WriteSorted(to[2 * first], std::move(pairs));
  }
}

inline void MrgSort(const LocalTensor<float>& to, const MrgSortSrcList<float>& from, const MrgSort4Info& info) {
  using emulator::Require;
  emulator::Issue("MrgSort", PIPE_V, to);
  emulator::RequireRepeats(info.repeatTimes);
  Require(!info.ifExhaustedSuspension, "the emulator merges only to the end");
  Require(info.validBit == 0b11 || info.validBit == 0b111 || info.validBit == 0b1111, "a merge has not 2 to 4 runs");
  const size_t runs = __builtin_popcount(info.validBit);
  const uint16_t* lengths = info.elementLengths;
  size_t total = 0;
  for (size_t run = 0; run < runs; total += lengths[run++]) {
    Require(lengths[run] <= 4095, "a merged run is longer than 4095");
    const bool regular =
        runs == 4 && lengths[run] == lengths[0] && from.runs[run].address() == from.runs[0][2 * total].address();
    Require(regular || info.repeatTimes == 1, "only a merge of four equal, adjacent runs can repeat");
  }
  for (size_t first = 0; first < info.repeatTimes * total; first += total) {
    std::vector<emulator::SortPair> pairs;
    for (size_t run = 0; run < runs; ++run) {
      emulator::RequireApart(to, 2 * total * info.repeatTimes, from.runs[run][2 * first], 2 * lengths[run]);
      for (size_t i = 0; i < lengths[run]; ++i) {
        pairs.push_back(emulator::SortPair::Read(from.runs[run], first + i));
      }
      Require(std::is_sorted(pairs.end() - lengths[run], pairs.end()), "a merged run is not sorted");
    }
    emulator::WriteSorted(to[2 * first], std::move(pairs));
  }
}

inline void Extract(const LocalTensor<float>& keys, const LocalTensor<uint32_t>& payloads,
                    const LocalTensor<float>& pairs, int32_t repeats) {
  emulator::Issue("Extract", PIPE_V, keys, payloads, pairs);
  emulator::RequireRepeats(repeats);
  for (size_t i = 0; i < repeats * emulator::kSortRun; ++i) {
    keys.Write(i, pairs.Read(2 * i));
    payloads.Write(i, pairs.ReinterpretCast<uint32_t>().Read(2 * i + 1));
  }
}

}  // namespace AscendC
