// The built-in vector types, aligned as on the device.
#pragma once

#define KG_VECTORS(name, T)                                                     \
  struct name##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct name##3 { T x, y, z; };                                                \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }            \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

KG_VECTORS(char, signed char)
KG_VECTORS(uchar, unsigned char)
KG_VECTORS(short, short)
KG_VECTORS(ushort, unsigned short)
KG_VECTORS(int, int)
KG_VECTORS(uint, unsigned)
KG_VECTORS(long, long)
KG_VECTORS(longlong, long long)
KG_VECTORS(ulonglong, unsigned long long)
KG_VECTORS(float, float)
KG_VECTORS(double, double)
#undef KG_VECTORS

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
