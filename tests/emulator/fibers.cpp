// Runs a grid's threads as fibers: see ptx.cuh. Blocks run one after another, or all at once if they cooperate.

#include <deque>
#include <vector>

#include "ptx.cuh"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr size_t kStackBytes = 1 << 16;

// All who have not ended must arrive.
struct Meeting {
  int expected = 0, arrived = 0, round = 0;
};

struct Warp {
  Meeting meeting;
  u64 words[2][32];  // by the round's parity
  float a[2][16][16], b[2][8][16];
};

struct Block {
  std::vector<char> shared;
  std::vector<Warp> warps;
  Meeting meeting, named[16];
  int votes[3] = {};
};

struct Copy {
  u32 target;
  uint4 vector;
};

struct Fiber {
  void* stack_pointer;
  Block* block;
  u32 block_index, thread;
  bool has_ended = false;
  const Meeting* meeting = nullptr;  // that it waits at
  int round = 0;
  std::vector<std::vector<Copy>> copies{1};
};

void (*entry)(const void*, u32);
const void* argument;
u32 argument_bytes;
Fiber* current;
void* scheduler;

[[noreturn]] void fail(const char* what) {
  fprintf(stderr, "%s, in block %u, thread %u\n", what, blockIdx.x, threadIdx.x);
  abort();
}

extern "C" void switch_stacks(void** from, void* to);
asm("switch_stacks: push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp;"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rax; jmp *%rax");

void yield() { switch_stacks(&current->stack_pointer, scheduler); }
Warp& own_warp() { return current->block->warps[current->thread / 32]; }

void settle(Meeting& meeting) {
  if (meeting.arrived && meeting.arrived == meeting.expected) meeting.arrived = 0, ++meeting.round;
}

void meet(Meeting& meeting) {
  current->meeting = &meeting, current->round = meeting.round;
  ++meeting.arrived, settle(meeting);
  if (current->round == meeting.round) yield();
  current->meeting = nullptr;
}

void meet_warp() {
  if (own_warp().meeting.expected != 32) fail("a warp-wide instruction after a lane has ended");
  meet(own_warp().meeting);
}

void start() {
  entry(argument, argument_bytes);
  current->has_ended = true;
  for (Meeting* meeting : {&own_warp().meeting, &current->block->meeting}) --meeting->expected, settle(*meeting);
  yield();
}

// A warp runs on for as long as it can, so that a missing barrier shows.
bool run_warp(Fiber* fibers) {
  bool has_run = false;
  for (int before = -1; before != fibers->block->warps[fibers->thread / 32].meeting.round;) {
    before = fibers->block->warps[fibers->thread / 32].meeting.round;
    for (current = fibers; current < fibers + 32; ++current) {
      if (current->has_ended || (current->meeting && current->meeting->round == current->round)) continue;
      threadIdx.x = current->thread, blockIdx.x = current->block_index, has_run = true;
      switch_stacks(&scheduler, current->stack_pointer);
    }
  }
  return has_run;
}

void run_blocks(u32 first, u32 count, u32 shared_bytes) {
  static std::deque<std::vector<char>> stacks;
  std::vector<Block> blocks(count);
  std::vector<Fiber> fibers(count * blockDim.x);
  while (stacks.size() < fibers.size()) stacks.emplace_back(kStackBytes);
  for (Block& block : blocks) {
    block.shared.assign(shared_bytes, -1), block.warps.resize(blockDim.x / 32), block.meeting.expected = blockDim.x;
    for (Warp& warp : block.warps) warp.meeting.expected = 32;
  }
  for (u32 index = 0; index < fibers.size(); ++index) {
    void** top = reinterpret_cast<void**>(stacks[index].data() + kStackBytes) - 2;
    *top = reinterpret_cast<void*>(start);
    fibers[index].stack_pointer = top - 6, fibers[index].block = &blocks[index / blockDim.x];
    fibers[index].block_index = first + index / blockDim.x, fibers[index].thread = index % blockDim.x;
  }
  for (bool has_run = true; has_run;) {
    has_run = false;
    for (u32 index = 0; index < fibers.size(); index += 32) has_run |= run_warp(&fibers[index]);
  }
  for (const Fiber& fiber : fibers)
    if (!fiber.has_ended) fail("a deadlock");
}

float float_of(u32 bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

}  // namespace

extern "C" void launch(void (*kernel)(const void*, u32), const void* bytes, u32 size, u32 blocks, u32 threads,
                       u32 shared_bytes, bool is_cooperative) {
  entry = kernel, argument = bytes, argument_bytes = size, gridDim.x = blocks, blockDim.x = threads;
  const u32 together = is_cooperative ? blocks : 1;
  for (u32 first = 0; first < blocks; first += together) run_blocks(first, together, shared_bytes);
}

char* dynamic_shared() { return current->block->shared.data(); }

char* shared_at(u32 address, u32 bytes) {
  if (address % 16 || address + u64{bytes} > current->block->shared.size()) fail("a bad address in shared memory");
  return dynamic_shared() + address;
}

int __syncthreads_or(int value) {
  Block& block = *current->block;
  const int round = block.meeting.round % 3;
  block.votes[round] |= value != 0, block.votes[(round + 1) % 3] = 0;
  meet(block.meeting);
  return block.votes[round];
}

void barrier_sync(int name, int threads) {
  current->block->named[name].expected = threads;
  meet(current->block->named[name]);
}

u64 load_relaxed(const u64* address) { return yield(), *address; }

void copy_async(u32 target, const void* source, u32 bytes) {
  if (reinterpret_cast<u64>(source) % 16) fail("a misaligned copy");
  Copy copy{target, {}};
  memcpy(&copy.vector, source, bytes);
  memset(shared_at(target, 16), -1, 16);
  current->copies.back().push_back(copy);
}

void commit_copies() { current->copies.emplace_back(); }

void wait_for_copies(int pending) {
  for (auto& groups = current->copies; groups.size() > 1u + pending; groups.erase(groups.begin()))
    for (const Copy& copy : groups.front()) memcpy(shared_at(copy.target, 16), &copy.vector, 16);
}

u64 exchange(u64 own, int lane) {
  u64* words = own_warp().words[own_warp().meeting.round % 2];
  words[current->thread % 32] = own;
  meet_warp();
  return words[lane];
}

void load_matrices(u32 (&words)[4], u32 row) {
  const u64* rows = own_warp().words[own_warp().meeting.round % 2];
  const int lane = current->thread % 32;
  exchange(row, 0);
  for (int i = 0; i < 4; ++i) memcpy(&words[i], shared_at(rows[8 * i + lane / 4], 16) + lane % 4 * 4, 4);
}

void multiply(float (&d)[4], const u32* a, const u32* b, int halves, char type) {
  Warp& warp = own_warp();
  const int turn = warp.meeting.round % 2, g = current->thread % 32 / 4, q = current->thread % 4;
  const auto put = [&](float* row, int half, u32 word) {
    float* pair = row + 8 * half + 2 * q;
    pair[0] = type == 'h' ? half_to_float(word) : float_of(type == 'b' ? word << 16 : word);
    pair[1] = type == 'h' ? half_to_float(word >> 16) : float_of(type == 'b' ? word & 0xFFFF0000 : 0);
  };
  for (int half = 0; half < halves; ++half) {
    put(warp.a[turn][g], half, a[2 * half]), put(warp.a[turn][g + 8], half, a[2 * half + 1]);
    put(warp.b[turn][g], half, b[half]);
  }
  meet_warp();
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 8 * halves; ++k) d[i] += warp.a[turn][g + i / 2 * 8][k] * warp.b[turn][2 * q + i % 2][k];
}

float half_to_float(u16 bits) {
  _Float16 value;
  memcpy(&value, &bits, 2);
  return value;
}

u32 half_pair(float low, float high) {
  const _Float16 pair[] = {static_cast<_Float16>(low), static_cast<_Float16>(high)};
  u32 word;
  memcpy(&word, pair, 4);
  return word;
}

u32 bfloat_pair(float low, float high) {
  const auto rounded = [](float value) {
    u32 bits;
    memcpy(&bits, &value, 4);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
}
