// Gives a process AVX-VNNI on a processor that has only AVX2, by doing the instructions that trap.
//
// A trap takes microseconds, so each vpdpbusd traps only once, and then becomes a jump to code that does
// it. That is safe for one thread. cpuid never traps, so the code under test has ud2 in its place.
#include <cpuid.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <initializer_list>

namespace {

constexpr int kPage = 4096;
constexpr int kDotBytes = 5;  // Just as long as a jump.
constexpr uint8_t kJump = 0xe9, kCall = 0xe8, kLoad = 0x6f, kStore = 0x7f;

int replaced;
// Some 60 bytes for each vpdpbusd. Here they are within a jump's reach of other libraries.
alignas(kPage) uint8_t replacements[1 << 20];

struct Operands {
  uint32_t sums[8];
  uint8_t unsigned_bytes[32];
  int8_t signed_bytes[32];
};

// vpdpbusd, as Intel's manual defines it. It changes no register.
[[gnu::no_caller_saved_registers, gnu::target("general-regs-only")]] void multiply(Operands* operands) {
  for (int i = 0; i < 32; ++i)
    operands->sums[i / 4] += operands->unsigned_bytes[i] * operands->signed_bytes[i];
}

// Writes machine code.
struct Writer {
  uint8_t* next;

  void bytes(std::initializer_list<int> values) {
    for (const int value : values) *next++ = value;
  }

  void word(int64_t value) {
    if (value != static_cast<int32_t>(value)) std::abort();
    for (int shift = 0; shift < 32; shift += 8) *next++ = value >> shift;
  }

  void branch(uint8_t opcode, const void* target) {
    bytes({opcode});
    word(reinterpret_cast<intptr_t>(target) - reinterpret_cast<intptr_t>(next + 4));
  }

  // lea distance(%rsp), %rsp
  void move_stack(int distance) {
    bytes({0x48, 0x8d, 0xa4, 0x24});
    word(distance);
  }

  // vmovdqu, between a 256-bit register and offset(%rsp)
  void move_vector(uint8_t opcode, int vector, int offset) {
    bytes({0xc5, vector < 8 ? 0xfe : 0x7e, opcode, 0x44 | vector % 8 << 3, 0x24, offset});
  }
};

void make_writable(uint8_t* code, size_t size) {
  const size_t in_page = reinterpret_cast<uintptr_t>(code) % kPage;
  if (mprotect(code - in_page, in_page + size, PROT_READ | PROT_WRITE | PROT_EXEC) != 0) std::abort();
}

bool is_ud2(const uint8_t* code) { return code[0] == 0x0f && code[1] == 0x0b; }

// VEX.256.66.0F38.W0 50, with three registers. AVX-512's encoding begins with 0x62, and stays illegal.
bool is_vpdpbusd(const uint8_t* code) {
  const bool has_prefix = code[0] == 0xc4 && (code[1] & 0x1f) == 2 && (code[2] & 0x87) == 5;
  return has_prefix && code[3] == 0x50 && code[4] >> 6 == 3;
}

void replace_vpdpbusd(uint8_t* code) {
  // VEX holds the second register, and the others' high bits, inverted.
  const int sums = (code[4] >> 3 & 7) | (code[1] & 0x80 ? 0 : 8);
  const int unsigned_bytes = ~code[2] >> 3 & 15;
  const int signed_bytes = (code[4] & 7) | (code[1] & 0x20 ? 0 : 8);

  static Writer writer{replacements};
  make_writable(code, kDotBytes);
  Writer{code}.branch(kJump, writer.next);

  constexpr int kFrame = 128 + sizeof(Operands);  // A function may use 128 bytes below its stack.
  writer.move_stack(-kFrame);
  writer.move_vector(kStore, sums, 0);
  writer.move_vector(kStore, unsigned_bytes, 32);
  writer.move_vector(kStore, signed_bytes, 64);
  writer.bytes({0x9c, 0x57});                    // pushf; push %rdi
  writer.bytes({0x48, 0x8d, 0x7c, 0x24, 0x10});  // lea 16(%rsp), %rdi
  writer.branch(kCall, reinterpret_cast<const void*>(multiply));
  writer.bytes({0x5f, 0x9d});  // pop %rdi; popf
  writer.move_vector(kLoad, sums, 0);
  writer.move_stack(kFrame);
  writer.branch(kJump, code + kDotBytes);
  ++replaced;
}

void do_cpuid(greg_t* registers) {
  const unsigned leaf = registers[REG_RAX];
  const unsigned subleaf = registers[REG_RCX];
  unsigned eax, ebx, ecx, edx;
  __cpuid_count(leaf, subleaf, eax, ebx, ecx, edx);
  if (leaf == 7 && subleaf == 0 && eax == 0) eax = 1;  // The last subleaf.
  if (leaf == 7 && subleaf == 1) eax |= 1 << 4;        // AVX-VNNI.
  registers[REG_RAX] = eax;
  registers[REG_RBX] = ebx;
  registers[REG_RCX] = ecx;
  registers[REG_RDX] = edx;
  registers[REG_RIP] += 2;
}

void on_illegal_instruction(int, siginfo_t*, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  auto* code = reinterpret_cast<uint8_t*>(registers[REG_RIP]);
  if (is_ud2(code)) {
    do_cpuid(registers);
  } else if (is_vpdpbusd(code)) {
    replace_vpdpbusd(code);
  } else {
    signal(SIGILL, SIG_DFL);  // It traps again, and ends the process.
  }
}

[[gnu::constructor]] void install() {
  make_writable(replacements, sizeof replacements);
  struct sigaction action{};
  action.sa_sigaction = on_illegal_instruction;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}

}  // namespace

extern "C" int count_replaced() { return replaced; }
