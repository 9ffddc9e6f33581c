// Switches between stacks.
#pragma once

#include <stddef.h>

#if defined(__x86_64__) && !defined(KG_PORTABLE_FIBERS)

// swapcontext makes a system call for the signal mask, which would be most of a kernel's time.
extern "C" void kg_switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .weak kg_switch_stack
  .hidden kg_switch_stack
  .type kg_switch_stack, @function
kg_switch_stack:
  .irp reg, rbx, rbp, r12, r13, r14, r15
  pushq %\reg
  .endr
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  .irp reg, r15, r14, r13, r12, rbp, rbx
  popq %\reg
  .endr
  ret
  .popsection
)");

namespace kg_emu {
struct Fiber {
  void* stack_pointer;
  void start(char* stack, size_t bytes, void (*entry)()) {
    // Six saved registers, then the entry point, then a slot that leaves the stack aligned as after a call.
    void** frame = reinterpret_cast<void**>(stack + bytes) - 8;
    frame[6] = reinterpret_cast<void*>(entry);
    frame[7] = nullptr;
    stack_pointer = frame;
  }
  void switch_to(Fiber& next) { kg_switch_stack(&stack_pointer, next.stack_pointer); }
};
}  // namespace kg_emu

#else

#include <ucontext.h>

namespace kg_emu {
struct Fiber {
  ucontext_t context;
  void start(char* stack, size_t bytes, void (*entry)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = bytes;
    makecontext(&context, entry, 0);
  }
  void switch_to(Fiber& next) { swapcontext(&context, &next.context); }
};
}  // namespace kg_emu

#endif
