// The emulator's stand-in for the Matmul library's tiling: it checks a fixed split against the cube's buffers.
#pragma once

#include "tiling/platform/platform_ascendc.h"

namespace emulator {

constexpr size_t kFractal = 16;

inline size_t Padded(size_t size) { return (size + kFractal - 1) / kFractal * kFractal; }

}  // namespace emulator

namespace matmul_tiling {

enum class TPosition { GM };
enum class CubeFormat { ND };
enum class DataType { DT_FLOAT, DT_FLOAT16, DT_BF16 };

}  // namespace matmul_tiling

namespace optiling {

struct TCubeTiling {
  int32_t singleCoreM, singleCoreN, singleCoreK, baseM, baseN, isBias;
  matmul_tiling::DataType operand, result;  // The emulator's own, in place of the buffer sizes that follow from them.
  int32_t baseK = 16, stepM = 1, stepN = 1, stepKa = 1, stepKb = 1, depthA1 = 1, depthB1 = 1;

  void set_stepM(int32_t value) { stepM = value; }
  void set_stepN(int32_t value) { stepN = value; }
  void set_stepKa(int32_t value) { stepKa = value; }
  void set_stepKb(int32_t value) { stepKb = value; }
  void set_depthA1(int32_t value) { depthA1 = value; }
  void set_depthB1(int32_t value) { depthB1 = value; }
};

}  // namespace optiling

namespace matmul_tiling {

class MatmulApiTiling {
 public:
  explicit MatmulApiTiling(const platform_ascendc::PlatformAscendC&) {}

  void SetAType(TPosition, CubeFormat, DataType type, bool transposed) {
    tiling_.operand = type;
    valid_ &= !transposed;
  }

  void SetBType(TPosition, CubeFormat, DataType type, bool transposed) {
    valid_ &= transposed && type == tiling_.operand;
  }

  void SetCType(TPosition, CubeFormat, DataType type) { tiling_.result = type; }
  void SetBiasType(TPosition, CubeFormat, DataType type) { valid_ &= type == DataType::DT_FLOAT; }
  void SetBias(bool present) { tiling_.isBias = present; }
  void SetOrgShape(int32_t rows, int32_t columns, int32_t depth) { valid_ &= rows > 0 && columns > 0 && depth > 0; }

  void SetShape(int32_t rows, int32_t columns, int32_t depth) {
    tiling_.singleCoreM = rows;
    tiling_.singleCoreN = columns;
    tiling_.singleCoreK = depth;
  }

  void SetFixSplit(int32_t rows, int32_t columns, int32_t depth) {
    tiling_.baseK = depth;
    tiling_.baseM = rows;
    tiling_.baseN = columns;
  }

  int64_t GetTiling(optiling::TCubeTiling& tiling) const {
    const size_t row_bytes = tiling_.baseN * sizeof(float);
    const bool fits = tiling_.baseM * row_bytes <= emulator::Chip::kL0cBytes &&
                      (!tiling_.isBias || row_bytes <= emulator::Chip::kBiasTableBytes);
    tiling = tiling_;
    return valid_ && Splits(tiling_.baseK, tiling_.singleCoreK) && fits && Splits(tiling_.baseM, tiling_.singleCoreM) &&
                   Splits(tiling_.baseN, tiling_.singleCoreN)
               ? 0
               : -1;
  }

 private:
  static bool Splits(size_t base, size_t size) {
    return base > 0 && base % emulator::kFractal == 0 && base <= emulator::Padded(size);
  }

  optiling::TCubeTiling tiling_ = {};
  bool valid_ = true;
};

}  // namespace matmul_tiling
