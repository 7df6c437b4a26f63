/* Calls an exported GEMM with no Python. c_library.py builds it, and compares it with torch's call.

   It loads x.bin, weight.bin, bias.bin and residual.bin, and then answers lines such as "sum 100":
   with the output's checksum, or with a call's microseconds on the "gpu" or on the "host". */
#define _POSIX_C_SOURCE 200809L
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "layer.h"

enum { CALLS = 20 };

static void *x, *weight, *bias, *residual, *out, *workspace;
static uint64_t *host;
static cudaStream_t stream;

static void require(int holds, const char *fault) {
  if (!holds) fprintf(stderr, "%s\n", fault), exit(1);
}

static void cuda(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }

static void call(int64_t rows) {
  int status = layer_fused(rows, x, weight, bias, residual, out, workspace,
                           LAYER_FUSED_MAX_WORKSPACE, stream);
  if (status != LAYER_OK) require(0, layer_error());
}

static void *load(const char *name, size_t bytes) {
  void *data = malloc(bytes), *on_gpu;
  FILE *file = fopen(name, "rb");
  require(data && file && fread(data, 1, bytes, file) == bytes, name);
  cuda(cudaMalloc(&on_gpu, bytes));
  cuda(cudaMemcpy(on_gpu, data, bytes, cudaMemcpyHostToDevice));
  fclose(file), free(data);
  return on_gpu;
}

static uint64_t checksum(int64_t rows) {
  uint64_t sum = 0, words = rows * N / 4;
  cuda(cudaMemsetAsync(out, 0xFF, 8 * words, stream));
  call(rows);
  cuda(cudaMemcpyAsync(host, out, 8 * words, cudaMemcpyDeviceToHost, stream));
  cuda(cudaStreamSynchronize(stream));
  for (uint64_t i = 0; i < words; ++i) sum += host[i] * (2 * i + 1);
  return sum;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static double host_time(int64_t rows) {
  for (int i = 0; i < CALLS; ++i) call(rows);
  double start = now();
  for (int i = 0; i < CALLS; ++i) call(rows);
  double elapsed = now() - start;
  cuda(cudaStreamSynchronize(stream));
  return elapsed / CALLS;
}

/* Times the last of three replays of a graph. */
static double gpu_time(int64_t rows) {
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaEvent_t start, end;
  float milliseconds;
  cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (int i = 0; i < CALLS; ++i) call(rows);
  cuda(cudaStreamEndCapture(stream, &graph));
  cuda(cudaGraphInstantiate(&replay, graph, 0));
  cuda(cudaEventCreate(&start)), cuda(cudaEventCreate(&end));
  for (int i = 0; i < 3; ++i) {
    if (i == 2) cuda(cudaEventRecord(start, stream));
    cuda(cudaGraphLaunch(replay, stream));
  }
  cuda(cudaEventRecord(end, stream)), cuda(cudaEventSynchronize(end));
  cuda(cudaEventElapsedTime(&milliseconds, start, end));
  cudaGraphExecDestroy(replay), cudaGraphDestroy(graph), cudaEventDestroy(start),
      cudaEventDestroy(end);
  return 1e3 * milliseconds / CALLS;
}

int main(void) {
  size_t most = LAYER_FUSED_MAX_SIZE;
  x = load("x.bin", 2 * most * K), weight = load("weight.bin", 2 * N * K);
  bias = load("bias.bin", 2 * N), residual = load("residual.bin", 2 * most * N);
  cuda(cudaMalloc(&out, 2 * most * N)), cuda(cudaMallocHost((void **)&host, 2 * most * N));
  cuda(cudaMalloc(&workspace, LAYER_FUSED_MAX_WORKSPACE));
  cuda(cudaStreamCreate(&stream));

  char what[8];
  for (long rows; scanf("%7s %ld", what, &rows) == 2; fflush(stdout)) {
    if (!strcmp(what, "sum"))
      printf("%lld\n", (long long)checksum(rows));
    else
      printf("%f\n", strcmp(what, "gpu") ? host_time(rows) : gpu_time(rows));
  }
  return 0;
}
