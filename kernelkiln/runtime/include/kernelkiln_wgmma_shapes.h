// Spells out wgmma for each width N, since an asm statement must list its operands. Include kernelkiln_wgmma.h instead.
#pragma once

#include <kernelkiln_shared.h>

namespace kiln {

// `Text` has two strings: TYPES follows "m64nN" in the instruction's name, and TAIL has its last operands.
template <int N> struct WgmmaShape {
    static_assert(N < 0, "wgmma's N, which is twice the accumulator's length, must be 8 or a multiple of 16 up to 256");
};

#define KILN_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define KILN_SUMS_8 KILN_FOUR(0)
#define KILN_SUMS_16 KILN_SUMS_8, KILN_FOUR(4)
#define KILN_SUMS_32 KILN_SUMS_16, KILN_FOUR(8), KILN_FOUR(12)
#define KILN_SUMS_48 KILN_SUMS_32, KILN_FOUR(16), KILN_FOUR(20)
#define KILN_SUMS_64 KILN_SUMS_48, KILN_FOUR(24), KILN_FOUR(28)
#define KILN_SUMS_80 KILN_SUMS_64, KILN_FOUR(32), KILN_FOUR(36)
#define KILN_SUMS_96 KILN_SUMS_80, KILN_FOUR(40), KILN_FOUR(44)
#define KILN_SUMS_112 KILN_SUMS_96, KILN_FOUR(48), KILN_FOUR(52)
#define KILN_SUMS_128 KILN_SUMS_112, KILN_FOUR(56), KILN_FOUR(60)
#define KILN_SUMS_144 KILN_SUMS_128, KILN_FOUR(64), KILN_FOUR(68)
#define KILN_SUMS_160 KILN_SUMS_144, KILN_FOUR(72), KILN_FOUR(76)
#define KILN_SUMS_176 KILN_SUMS_160, KILN_FOUR(80), KILN_FOUR(84)
#define KILN_SUMS_192 KILN_SUMS_176, KILN_FOUR(88), KILN_FOUR(92)
#define KILN_SUMS_208 KILN_SUMS_192, KILN_FOUR(96), KILN_FOUR(100)
#define KILN_SUMS_224 KILN_SUMS_208, KILN_FOUR(104), KILN_FOUR(108)
#define KILN_SUMS_240 KILN_SUMS_224, KILN_FOUR(112), KILN_FOUR(116)
#define KILN_SUMS_256 KILN_SUMS_240, KILN_FOUR(120), KILN_FOUR(124)

#define KILN_NAMES_8 "%0, %1, %2, %3"
#define KILN_NAMES_16 KILN_NAMES_8 ", %4, %5, %6, %7"
#define KILN_NAMES_32 KILN_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define KILN_NAMES_48 KILN_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define KILN_NAMES_64 KILN_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define KILN_NAMES_80 KILN_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define KILN_NAMES_96 KILN_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define KILN_NAMES_112 KILN_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define KILN_NAMES_128 KILN_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define KILN_NAMES_144 KILN_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define KILN_NAMES_160 KILN_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define KILN_NAMES_176 KILN_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define KILN_NAMES_192 KILN_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define KILN_NAMES_208 KILN_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define KILN_NAMES_224 KILN_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define KILN_NAMES_240 KILN_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define KILN_NAMES_256 KILN_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

// I0 to I7 are the numbers of the operands after the accumulators.
#define KILN_WGMMA(N, I0, I1, I2, I3, I4, I5, I6, I7)                                                              \
    template <> struct WgmmaShape<N> {                                                                             \
        template <class Text> static KILN_INLINE void issue(float (&d)[N / 2], uint64_t a, uint64_t b, int adds) { \
            asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %" #I0 ", 0; wgmma.mma_async.sync.aligned.m64n" #N  \
                         "%" #I1 " {" KILN_NAMES_##N "}, %" #I4 ", %" #I2 ", adds, %" #I3 "; }"                    \
                         : KILN_SUMS_##N                                                                           \
                         : "r"(adds), "C"(Text::TYPES), "l"(b), "C"(Text::TAIL), "l"(a));                          \
        }                                                                                                          \
        template <class Text>                                                                                      \
        static KILN_INLINE void issue(float (&d)[N / 2], const unsigned (&a)[4], uint64_t b, int adds) {           \
            asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %" #I0 ", 0; wgmma.mma_async.sync.aligned.m64n" #N  \
                         "%" #I1 " {" KILN_NAMES_##N "}, {%" #I4 ", %" #I5 ", %" #I6 ", %" #I7 "}, %" #I2          \
                         ", adds, %" #I3 "; }"                                                                     \
                         : KILN_SUMS_##N                                                                           \
                         : "r"(adds), "C"(Text::TYPES), "l"(b), "C"(Text::TAIL), "r"(a[0]), "r"(a[1]), "r"(a[2]),  \
                           "r"(a[3]));                                                                             \
        }                                                                                                          \
    };

KILN_WGMMA(8, 4, 5, 6, 7, 8, 9, 10, 11)
KILN_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15)
KILN_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
KILN_WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31)
KILN_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
KILN_WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47)
KILN_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
KILN_WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63)
KILN_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
KILN_WGMMA(144, 72, 73, 74, 75, 76, 77, 78, 79)
KILN_WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87)
KILN_WGMMA(176, 88, 89, 90, 91, 92, 93, 94, 95)
KILN_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103)
KILN_WGMMA(208, 104, 105, 106, 107, 108, 109, 110, 111)
KILN_WGMMA(224, 112, 113, 114, 115, 116, 117, 118, 119)
KILN_WGMMA(240, 120, 121, 122, 123, 124, 125, 126, 127)
KILN_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135)

}  // namespace kiln
