// What generated kernels share. NVRTC has no standard headers, so this needs none.

typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned int uint32;
typedef unsigned long long uint64;
typedef unsigned short float16;  // only ever converted, so it travels as its bits
typedef float float32;
typedef double float64;

#define HELPER static __device__ __forceinline__

// Adjacent elements that one instruction loads or stores.
template <class T, int N> struct __align__(sizeof(T) * N) Vector { T at[N]; };

HELPER float32 widen(float16 bits) {
  float32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
  return wide;
}

HELPER float16 narrow(float32 wide) {
  float16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(wide));
  return bits;
}

// Unlike fmaxf and fminf, these keep a NaN.
#if __CUDA_ARCH__ >= 800
HELPER float32 maximumf(float32 a, float32 b) {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
}

HELPER float32 minimumf(float32 a, float32 b) {
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
}
#else
HELPER float32 maximumf(float32 a, float32 b) { return a < b || b != b ? b : a; }
HELPER float32 minimumf(float32 a, float32 b) { return b < a || b != b ? b : a; }
#endif

template <class T, class F> HELPER T saturate(F x, T least, T greatest) {
  return x != x ? (T)0 : x <= (F)least ? least : x >= (F)greatest ? greatest : (T)x;
}

// Division of data truncates, and is defined for a zero divisor and for the least integer.
template <class T> HELPER T divide(T a, T b) {
  return b == 0 ? (T)0 : (T)-1 < 0 && b == (T)-1 ? (T)(0 - (uint64)a) : (T)(a / b);
}

template <class T> HELPER T remainder_of(T a, T b) {
  return b == 0 || ((T)-1 < 0 && b == (T)-1) ? (T)0 : (T)(a % b);
}

// Division of sizes rounds down exactly as the VM's does, by zero too.
HELPER int64 floordiv(int64 a, int64 b) {
  return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// 64-bit division is slow, and sizes seldom need it.
HELPER uint64 quotient(uint64 a, uint64 b) {
  return b == 0 ? 0 : (a | b) >> 32 ? a / b : (uint32)a / (uint32)b;
}

template <class T> HELPER T smaller(T a, T b) { return b < a ? b : a; }
template <class T> HELPER T larger(T a, T b) { return a < b ? b : a; }

// The first thread to meet a bad index tells why.
HELPER void fail(uint64* status, int64 lookup, int64 index, int64 size, int64 call) {
  if (atomicCAS(status, (uint64)0, (uint64)lookup) == 0) {
    status[1] = index;
    status[2] = size;
    status[3] = call;
  }
}


extern "C" __global__ void __launch_bounds__(256) relaxvm_transpose(
    const float32* __restrict__ in0,
    float32* __restrict__ out,
    int64 n_0,
    uint64* status,
    int64 call) {
  const int32 block_1 = blockIdx.x;
  const int32 thread_2 = threadIdx.x;
  const int64 number_3 = (int64)block_1 * 256 + (int64)thread_2;
  const int64 t_4 = n_0 * 8 - number_3;
  const bool t_5 = (int64)0 < t_4;
  if (t_5) {
    const int64 i_6 = number_3;
    const int32 mod_7 = (uint64)(i_6) % 8;
    const int64 floordiv_8 = (uint64)(i_6) / 8;
    const int64 mod_9 = floordiv_8 - (int64)quotient(floordiv_8, n_0) * (n_0);
    const int64 mod_10 = mod_9 - (int64)quotient(mod_9, n_0) * (n_0);
    const float32 t_11 = in0[(int64)mod_7 * 2 + mod_10 * 32];
    const float32 t_12 = in0[(int64)mod_7 * 2 + mod_10 * 32 + 16];
    const float32 t_13 = in0[(int64)mod_7 * 2 + mod_10 * 32 + 1];
    const float32 t_14 = in0[(int64)mod_7 * 2 + mod_10 * 32 + 17];
    *(Vector<float32, 4>*)&out[i_6 * 4] = {{t_11, t_12, t_13, t_14}};
  }
}

extern "C" __global__ void __launch_bounds__(256) relaxvm_transpose_1(
    const float32* __restrict__ in0,
    float32* __restrict__ out,
    int64 n_0,
    uint64* status,
    int64 call) {
  const int32 block_1 = blockIdx.x;
  const int32 thread_2 = threadIdx.x;
  const int64 number_3 = (int64)block_1 * 256 + (int64)thread_2;
  const int64 t_4 = n_0 * 8 - number_3;
  const bool t_5 = (int64)0 < t_4;
  if (t_5) {
    const int64 i_6 = number_3;
    const int32 mod_7 = (uint64)(i_6) % 4;
    const int64 floordiv_8 = (uint64)(i_6) / 4;
    const int32 mod_9 = (uint64)(floordiv_8) % 2;
    const int64 floordiv_10 = (uint64)(i_6) / 8;
    const int64 mod_11 = floordiv_10 - (int64)quotient(floordiv_10, n_0) * (n_0);
    const int64 mod_12 = mod_11 - (int64)quotient(mod_11, n_0) * (n_0);
    const float32 t_13 = in0[(int64)mod_7 * 8 + (int64)mod_9 + mod_12 * 32];
    const float32 t_14 = in0[(int64)mod_7 * 8 + (int64)mod_9 + mod_12 * 32 + 2];
    const float32 t_15 = in0[(int64)mod_7 * 8 + (int64)mod_9 + mod_12 * 32 + 4];
    const float32 t_16 = in0[(int64)mod_7 * 8 + (int64)mod_9 + mod_12 * 32 + 6];
    *(Vector<float32, 4>*)&out[i_6 * 4] = {{t_13, t_14, t_15, t_16}};
  }
}

extern "C" __global__ void __launch_bounds__(256) relaxvm_fused_relu_add(
    const float32* __restrict__ in0,
    float32* __restrict__ out,
    int64 n_0,
    uint64* status,
    int64 call) {
  const int32 block_1 = blockIdx.x;
  const int32 thread_2 = threadIdx.x;
  const int64 number_3 = (int64)block_1 * 256 + (int64)thread_2;
  const int64 t_4 = n_0 * 4 - number_3;
  const bool t_5 = (int64)0 < t_4;
  if (t_5) {
    const int64 i_6 = number_3;
    const int32 mod_7 = (uint64)(i_6) % 2;
    const int64 floordiv_8 = (uint64)(i_6) / 2;
    const int32 mod_9 = (uint64)(floordiv_8) % 2;
    const int64 floordiv_10 = (uint64)(i_6) / 4;
    const int64 mod_11 = floordiv_10 - (int64)quotient(floordiv_10, n_0) * (n_0);
    const Vector<float32, 4> t_12 = *(const Vector<float32, 4>*)&in0[(int64)mod_7 * 4 + (int64)mod_9 * 8 + mod_11 * 16];
    const float32 t_13 = maximumf(t_12.at[0], 0.0f);
    const float32 t_14 = maximumf(t_12.at[1], 0.0f);
    const float32 t_15 = maximumf(t_12.at[2], 0.0f);
    const float32 t_16 = maximumf(t_12.at[3], 0.0f);
    const float32 t_17 = t_13 + t_12.at[0];
    const float32 t_18 = t_14 + t_12.at[1];
    const float32 t_19 = t_15 + t_12.at[2];
    const float32 t_20 = t_16 + t_12.at[3];
    *(Vector<float32, 4>*)&out[i_6 * 4] = {{t_17, t_18, t_19, t_20}};
  }
}

extern "C" __global__ void __launch_bounds__(256) relaxvm_gather(
    const float32* __restrict__ in0,
    const int64* __restrict__ in1,
    float32* __restrict__ out,
    int64 n_0,
    uint64* status,
    int64 call) {
  const int32 block_1 = blockIdx.x;
  const int32 thread_2 = threadIdx.x;
  const int64 t_3 = -thread_2 + 8;
  const bool t_4 = (int64)0 < t_3;
  if (t_4) {
    const int32 i_5 = thread_2;
    const int32 floordiv_6 = (uint32)(i_5) / 4;
    const int64 t_7 = in1[floordiv_6];
    const int64 t_8 = n_0;
    float32 t_9 = 0;
    float32 t_10 = 0;
    float32 t_11 = 0;
    float32 t_12 = 0;
    const int32 mod_14 = (uint32)(i_5) % 4;
    if (-t_8 <= t_7 && t_7 < t_8) {
      const int64 at_13 = t_7 < 0 ? t_7 + t_8 : t_7;
      const Vector<float32, 4> t_15 = *(const Vector<float32, 4>*)&in0[at_13 * 16 + (int64)mod_14 * 4];
      t_9 = t_15.at[0];
      t_10 = t_15.at[1];
      t_11 = t_15.at[2];
      t_12 = t_15.at[3];
    }
    else fail(status, 1, t_7, t_8, call);
    *(Vector<float32, 4>*)&out[i_5 * 4] = {{t_9, t_10, t_11, t_12}};
  }
}
