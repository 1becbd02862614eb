// Plays XLA's part in one call of KERNEL, with three threads: emulated_call OPERAND_COUNT FILE...
// Each file is a buffer, which ends at a protected page and is written back afterwards.
// The test defines the offsets into XLA's structures.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define FIELD(type, base, offset) (*(type *)((char *)(base) + (offset)))

void *KERNEL(void *frame);
_Alignas(64) char STATE[STATE_BYTES];

struct request {
  size_t size;
  void *extension, *context, *first, *second;
};

static void *count_threads(struct request *request) {
  *(long *)request->first = 3;
  return NULL;
}

static void *schedule(struct request *request) {
  pthread_t thread;
  if (pthread_create(&thread, NULL, request->first, request->second)) abort();
  return NULL;
}

int main(int argc, char **argv) {
  static _Alignas(8) char frame[256], api[256], buffers[MAX_BUFFERS][64];
  long operands = atol(argv[1]), count = argc - 2, page = sysconf(_SC_PAGESIZE), sizes[MAX_BUFFERS];
  void *table[MAX_BUFFERS];
  FILE *files[MAX_BUFFERS];
  for (long i = 0; i < count; i++) {
    fseek(files[i] = fopen(argv[2 + i], "r+b"), 0, SEEK_END);
    long length = ((sizes[i] = ftell(files[i])) + page - 1) / page * page;
    char *end = (char *)mmap(NULL, length + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + length;
    mprotect(end - length, length, PROT_READ | PROT_WRITE);
    FIELD(char *, table[i] = buffers[i], Buffer_data) = end - sizes[i];
    rewind(files[i]);
    if (fread(end - sizes[i], 1, sizes[i], files[i]) != sizes[i]) abort();
  }
  FIELD(void *, api, Api_XLA_FFI_ThreadPool_NumThreads) = count_threads;
  FIELD(void *, api, Api_XLA_FFI_ThreadPool_Schedule) = schedule;
  FIELD(void *, frame, CallFrame_api) = api;
  FIELD(long, frame, CallFrame_args_size) = operands;
  FIELD(void *, frame, CallFrame_args_args) = table;
  FIELD(long, frame, CallFrame_rets_size) = count - operands;
  FIELD(void *, frame, CallFrame_rets_rets) = table + operands;
  if (pthread_key_create((pthread_key_t *)STATE, free) || KERNEL(frame)) abort();
  for (long i = 0; i < count; i++) {
    rewind(files[i]);
    fwrite(FIELD(char *, table[i], Buffer_data), 1, sizes[i], files[i]);
    fclose(files[i]);
  }
  return 0;
}
