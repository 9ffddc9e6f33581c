// Included first in a dry run's build. A launcher notes each kernel here in place of starting it, and returns the
// notes.
#pragma once
#define KG_DRY_RUN

#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <initializer_list>
#include <string>

namespace dry_run {

static thread_local std::string pending, returned;

// An argument is noted as words of 64 bits, so that an address in it is one word.
template <class Argument>
static void note_argument(Argument given) {
  // Outside a union, GCC 12 clears the wrong bytes after a long array of structs.
  union {
    Argument value;
  } argument{given};
#ifndef __CUDA_ARCH__
  __builtin_clear_padding(&argument);
#endif
  uint64_t words[(sizeof argument + 7) / 8] = {};
  memcpy(words, &argument, sizeof argument);
  for (const unsigned long long word : words) {
    char text[18];
    snprintf(text, sizeof text, " %016llx", word);
    pending += text;
  }
}

// `configuration` is all that shapes the launch: the grid, the block, the shared memory and any attribute.
template <class... Parameters, class... Arguments>
static void note(void (*kernel)(Parameters...), std::initializer_list<int> configuration,
                 const Arguments&... arguments) {
  for (const int value : configuration) pending += std::to_string(value) + ",";
  (note_argument<Parameters>(arguments), ...);
  pending += ";";
}

static const char* notes() {
  returned = std::move(pending);
  pending.clear();
  return returned.c_str();
}

}  // namespace dry_run
