/* Launches the entries of a table. The C library, ONNX Runtime, AOTInductor and TVM all call this.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(hidden)

enum { CUTEGEMM_OK, CUTEGEMM_BAD_SIZE, CUTEGEMM_BAD_POINTER, CUTEGEMM_CUDA_ERROR };

/* The number of the entry with this name, or -1. */
int cutegemm_find(const char *name);

/* The bytes that a call of this size needs, and the most that any size needs. */
size_t cutegemm_workspace(int entry, int64_t size);
size_t cutegemm_most_workspace(int entry);

/* `pointers` are the inputs, the outputs and then the workspace. */
int cutegemm_call(int entry, int64_t size, void *const *pointers, size_t workspace_bytes,
                  void *stream);

/* The same for tensors whose first dimension is the size, and whose rows are independent. More
   rows than the entry has are computed in several calls, and none in no call. */
int cutegemm_call_in_parts(int entry, int64_t size, void *const *pointers, size_t workspace_bytes,
                           void *stream);

/* Makes a GPU this thread's current one, as cudaSetDevice does. */
int cutegemm_use_device(int device);

/* What was wrong in this thread's last call that failed. */
const char *cutegemm_message(void);

/* A function of the CUDA driver, or NULL and a message. */
void *cutegemm_driver(const char *name);

/* Turns the driver's result into a status and a message. */
int cutegemm_check(int result, const char *action);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
