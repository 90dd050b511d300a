// Packing and local reduction. It includes no header, so NVRTC alone can compile it.
// kernels.py lays out the same structures and numbers.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
struct alignas(16) u128 { u64 low, high; };

#define EACH(i, count) \
  for (u64 i = blockIdx.x * (u64)blockDim.x + threadIdx.x; i < (count); i += gridDim.x * (u64)blockDim.x)

// Many runs of bytes in one launch, one for each row of blocks.

struct Segment { u64 target, source, nbytes; };
struct Segments { Segment at[128]; };

template <typename Word>
__device__ void copy_words(Segment segment) {
  u64 words = segment.nbytes / sizeof(Word), done = words * sizeof(Word);
  EACH(i, words) ((Word*)segment.target)[i] = ((const Word*)segment.source)[i];
  EACH(i, segment.nbytes - done) ((u8*)segment.target)[done + i] = ((const u8*)segment.source)[done + i];
}

extern "C" __global__ void copy_segments(const Segments segments) {
  Segment segment = segments.at[blockIdx.y];
  u64 addresses = segment.target | segment.source;
  if (addresses % 16 == 0) copy_words<u128>(segment);
  else if (addresses % 4 == 0) copy_words<u32>(segment);
  else copy_words<u8>(segment);
}

// Part of a strided array, to or from packed bytes. The part may begin or end inside an element.

struct Axis { u64 length; i64 stride; };
struct Strided {
  u64 packed, base, start, nbytes, itemsize, word, unpack, ndim;
  u64 flip_low, flip_high;  // XORed into each element: the sign bits of a lazily negated view
  Axis axes[64];            // innermost first
};

template <typename Word>
__device__ void move_word(u64 target, u64 source, u64 flip) {
  *(Word*)target = *(const Word*)source ^ (Word)flip;
}

extern "C" __global__ void copy_strided(const Strided array) {
  EACH(i, array.nbytes / array.word) {
    u64 position = array.start + i * array.word;
    u64 element = position / array.itemsize, within = position - element * array.itemsize;
    u64 scattered = array.base + within, packed = array.packed + i * array.word;
    for (u64 axis = 0; axis < array.ndim; axis++) {
      u64 length = array.axes[axis].length, outer = element / length;
      scattered += (i64)(element - outer * length) * array.axes[axis].stride;
      element = outer;
    }
    u64 flip = (within < 8 ? array.flip_low : array.flip_high) >> within % 8 * 8;
    u64 target = array.unpack ? scattered : packed, source = array.unpack ? packed : scattered;
    if (array.word == 8) move_word<u64>(target, source, flip);
    else if (array.word == 4) move_word<u32>(target, source, flip);
    else if (array.word == 2) move_word<u16>(target, source, flip);
    else move_word<u8>(target, source, flip);
  }
}

// Reduction of several arrays into one, in their order, so that every rank gets the same bits.

enum Op { SUM, PROD, MIN, MAX, BAND, BOR, BXOR };
struct Reduction {
  u64 target, count, dtype, op, divisor, nsources;
  u64 step;  // if not 0, the sources lie this far apart, from the first
  u64 sources[256];
};

template <typename T>
struct Integer {
  typedef T Stored;
  typedef T Value;
  __device__ static T load(T stored, u64) { return stored; }
  __device__ static T store(T value, u64) { return value; }
  __device__ static T apply(u64 op, T a, T b) {
    switch (op) {
      case SUM: return (T)((u64)a + (u64)b);  // unsigned, so that overflow wraps
      case PROD: return (T)((u64)a * (u64)b);
      case MIN: return a < b ? a : b;
      case MAX: return a > b ? a : b;
      case BAND: return a & b;
      case BOR: return a | b;
      default: return a ^ b;
    }
  }
};

template <typename T>
struct Real {
  typedef T Stored;
  typedef T Value;
  __device__ static T load(T stored, u64) { return stored; }
  __device__ static T store(T value, u64 divisor) { return divisor == 1 ? value : value / (T)divisor; }
  __device__ static T apply(u64 op, T a, T b) {
    switch (op) {
      case SUM: return a + b;
      case PROD: return a * b;
      case MIN: return a < b || a != a ? a : b;  // NaN wins
      default: return a > b || a != a ? a : b;
    }
  }
};

#ifdef __CUDA_ARCH__
__device__ float from_half(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
__device__ u16 to_half(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

struct Half : Real<float> {
  typedef u16 Stored;
  __device__ static float load(u16 bits, u64) { return from_half(bits); }
  __device__ static u16 store(float value, u64 divisor) { return to_half(Real::store(value, divisor)); }
};

struct Bfloat : Real<float> {
  typedef u16 Stored;
  // It has float's range, so an average is scaled down by a power of two first, or the sum could overflow.
  __device__ static float scale(u64 divisor) { return __uint_as_float((u32)(63 + __clzll(divisor - 1)) << 23); }
  __device__ static float load(u16 bits, u64 divisor) { return __uint_as_float((u32)bits << 16) * scale(divisor); }
  __device__ static u16 store(float value, u64 divisor) {
    u32 bits = __float_as_uint(value / (divisor * scale(divisor)));
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
  }
};

template <typename T>
struct ComplexProduct {  // sums are done as pairs of reals
  struct Value { T real, imag; };
  typedef Value Stored;
  __device__ static Value load(Value stored, u64) { return stored; }
  __device__ static Value store(Value value, u64) { return value; }
  __device__ static Value apply(u64, Value a, Value b) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  }
};

#define COMBINE(number, Kind)                                                                          \
  case number:                                                                                         \
    EACH(i, job.count) {                                                                               \
      Kind::Value value = Kind::load(((const Kind::Stored*)job.sources[0])[i], job.divisor);           \
      _Pragma("unroll 1") for (u64 k = 1; k < job.nsources; k++) {                                     \
        u64 source = job.step ? job.sources[0] + k * job.step : job.sources[k];                        \
        value = Kind::apply(job.op, value, Kind::load(((const Kind::Stored*)source)[i], job.divisor)); \
      }                                                                                                \
      ((Kind::Stored*)job.target)[i] = Kind::store(value, job.divisor);                                \
    }                                                                                                  \
    break;

extern "C" __global__ void combine(const Reduction job) {
  switch (job.dtype) {
    COMBINE(0, Integer<signed char>)
    COMBINE(1, Integer<u8>)
    COMBINE(2, Integer<short>)
    COMBINE(3, Integer<u16>)
    COMBINE(4, Integer<int>)
    COMBINE(5, Integer<u32>)
    COMBINE(6, Integer<i64>)
    COMBINE(7, Integer<u64>)
    COMBINE(8, Half)
    COMBINE(9, Bfloat)
    COMBINE(10, Real<float>)
    COMBINE(11, Real<double>)
    COMBINE(12, ComplexProduct<float>)
    COMBINE(13, ComplexProduct<double>)
  }
}

// Half precision to float32 and back, around a reduction by NCCL.

struct Conversion { u64 target, source, count, bfloat, widen, divisor; };

template <typename Kind>
__device__ void convert_all(Conversion job) {
  EACH(i, job.count) {
    if (job.widen) ((float*)job.target)[i] = Kind::load(((const u16*)job.source)[i], job.divisor);
    else ((u16*)job.target)[i] = Kind::store(((const float*)job.source)[i], job.divisor);
  }
}

extern "C" __global__ void convert(const Conversion job) {
  if (job.bfloat) convert_all<Bfloat>(job);
  else convert_all<Half>(job);
}
