// Atomics. One fiber runs at a time, so they are plain updates.
#pragma once

#define KG_ATOMIC(name, updated)                \
  template <class T, class U>                   \
  T name(T* address, U operand) {               \
    const T old = *address, value = T(operand); \
    *address = (updated);                       \
    return old;                                 \
  }

KG_ATOMIC(atomicAdd, old + value)
KG_ATOMIC(atomicAdd_block, old + value)
KG_ATOMIC(atomicSub, old - value)
KG_ATOMIC(atomicExch, value)
KG_ATOMIC(atomicMin, value < old ? value : old)
KG_ATOMIC(atomicMax, value > old ? value : old)
KG_ATOMIC(atomicAnd, old& value)
KG_ATOMIC(atomicOr, old | value)
KG_ATOMIC(atomicXor, old ^ value)
KG_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
KG_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
#undef KG_ATOMIC

template <class T, class U, class V>
T atomicCAS(T* address, U expected, V value) {
  const T old = *address;
  if (old == T(expected)) *address = T(value);
  return old;
}
