/* Plays the tapes that recorder.py wrote. table.py supplies table.inc and table.bin.

   The driver is opened by the first call, and its few types are declared here. So building needs
   no CUDA toolkit, and a library loads on a machine with no GPU. */
#include "runtime.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#ifndef CUTEGEMM_DRIVER
#define CUTEGEMM_DRIVER "libcuda.so.1"
#endif

enum { ALIGNMENT = 16, MAX_POINTERS = 32, MAX_DEVICES = 64 };
enum { MAX_ATTRIBUTES = 8, MAX_MAPS = 32, MAX_PARAMETERS = 256 };
enum { INVALID_CONTEXT = 201, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 }; /* from cuda.h */

/* The table. */

struct pairs {
  const uint32_t (*at)[2];
  uint32_t count;
};

struct function {
  const void *cubin;
  const char *name;
  struct pairs attributes;
  const uint32_t *words; /* of each parameter, or 0 for a tensor map */
  uint32_t parameters;
  void *kernel;
  _Atomic uint64_t devices; /* a bit for each on which it is ready */
};

struct span {
  int64_t first, last;
  const uint32_t *tape;
  uint32_t words;
  struct pairs slopes;    /* a word, and what each step in size adds to it */
  struct pairs addresses; /* a word, and the pointer from which its 64 bits are an offset */
};

struct entry {
  const char *name;
  uint32_t inputs, tensors;
  uint32_t in_place; /* a bit for each input that may be the first output */
  const char *const *names;
  const size_t *row_bytes;
  size_t most_workspace;
  const struct span *spans;
  uint32_t span_count;
};

__asm__(
    ".pushsection .rodata\n.balign 64\n.globl cutegemm_blob\n.hidden cutegemm_blob\n"
    "cutegemm_blob: .incbin \"table.bin\"\n.popsection");
extern const char cutegemm_blob[] __attribute__((visibility("hidden")));
#include "table.inc"

/* A tape has the bytes behind each pointer, two counts, and that many edits and launches. A launch
   is followed by its attributes, of four words each, and by its parameters. */

struct edit { /* of a tensor map, after the driver has made it */
  uint32_t map, word, kept, set;
};

struct launch {
  uint32_t function, grid[3], block[3], shared_bytes, attributes;
};

struct map {
  void *address;
  uint64_t extents[5], strides[4];
  uint32_t type, rank, box[5], steps[5], interleave, swizzle, promotion, fill;
};

/* The driver. */

struct attribute { /* CUlaunchAttribute */
  uint32_t id;
  _Alignas(8) uint32_t value[16];
};

struct configuration { /* CUlaunchConfig */
  uint32_t grid[3], block[3], shared_bytes;
  void *stream;
  struct attribute *attributes;
  uint32_t attribute_count;
};

#define DRIVER_FUNCTIONS(X)                                                                       \
  X(cuInit, unsigned)                                                                             \
  X(cuGetErrorName, int, const char **)                                                           \
  X(cuCtxGetDevice, int *)                                                                        \
  X(cuCtxSetCurrent, void *)                                                                      \
  X(cuDevicePrimaryCtxRetain, void **, int)                                                       \
  X(cuDeviceGetAttribute, int *, int, int)                                                        \
  X(cuLibraryLoadData, void **, const void *, void *, void *, unsigned, void *, void *, unsigned) \
  X(cuLibraryGetKernel, void **, void *, const char *)                                            \
  X(cuKernelSetAttribute, int, int, void *, int)                                                  \
  X(cuTensorMapEncodeTiled, void *, int, uint32_t, void *, const uint64_t *, const uint64_t *,    \
    const uint32_t *, const uint32_t *, int, int, int, int)                                       \
  X(cuLaunchKernelEx, const struct configuration *, void *, void **, void **)

#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
DRIVER_FUNCTIONS(DECLARE)

static void *driver;
static char driver_fault[256];
static _Thread_local char message[512];

static int fail(int status, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  return status;
}

const char *cutegemm_message(void) { return message; }

int cutegemm_check(int result, const char *action) {
  const char *name = NULL;
  if (!result) return CUTEGEMM_OK;
  cuGetErrorName(result, &name);
  return fail(CUTEGEMM_CUDA_ERROR, "%s: the driver answered %s", action, name ? name : "an error");
}

#define TRY(call)                \
  do {                           \
    int status_ = (call);        \
    if (status_) return status_; \
  } while (0)
#define CUDA(name, ...) TRY(cutegemm_check(name(__VA_ARGS__), #name))

static void open_driver_once(void) {
#define FIND(name, ...) &&(*(void **)&name = dlsym(driver, #name))
  if (!((driver = dlopen(CUTEGEMM_DRIVER, RTLD_NOW)) DRIVER_FUNCTIONS(FIND)))
    snprintf(driver_fault, sizeof driver_fault, "a driver for CUDA 12 or newer is needed: %s",
             dlerror());
  else if (cutegemm_check(cuInit(0), "cuInit"))
    snprintf(driver_fault, sizeof driver_fault, "%.200s", message);
}

static int open_driver(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_driver_once);
  return *driver_fault ? fail(CUTEGEMM_CUDA_ERROR, "%s", driver_fault) : CUTEGEMM_OK;
}

void *cutegemm_driver(const char *name) {
  if (open_driver()) return NULL;
  void *found = dlsym(driver, name);
  if (!found) fail(CUTEGEMM_CUDA_ERROR, "the driver has no %s", name);
  return found;
}

int cutegemm_use_device(int device) {
  void *context;
  int current;
  TRY(open_driver());
  if (!cuCtxGetDevice(&current) && current == device) return CUTEGEMM_OK;
  CUDA(cuDevicePrimaryCtxRetain, &context, device);
  CUDA(cuCtxSetCurrent, context);
  return CUTEGEMM_OK;
}

/* A thread that has no context gets the first GPU's, as it would from the CUDA runtime. */
static int current_device(int *device) {
  TRY(open_driver());
  int result = cuCtxGetDevice(device);
  if (result == INVALID_CONTEXT) return cutegemm_use_device(*device = 0);
  return cutegemm_check(result, "cuCtxGetDevice");
}

static int load(struct function *function, int device) {
  int major, minor;
  void *library;
  CUDA(cuDeviceGetAttribute, &major, CAPABILITY_MAJOR, device);
  CUDA(cuDeviceGetAttribute, &minor, CAPABILITY_MINOR, device);
  if (major != 9 || minor != 0)
    return fail(CUTEGEMM_CUDA_ERROR,
                "GPU %d has compute capability %d.%d, and the kernels need "
                "a Hopper GPU (9.0)",
                device, major, minor);
  if (!function->kernel) {
    CUDA(cuLibraryLoadData, &library, function->cubin, NULL, NULL, 0, NULL, NULL, 0);
    CUDA(cuLibraryGetKernel, &function->kernel, library, function->name);
  }
  for (uint32_t i = 0; i < function->attributes.count; ++i) {
    const uint32_t *attribute = function->attributes.at[i];
    CUDA(cuKernelSetAttribute, attribute[0], attribute[1], function->kernel, device);
  }
  return CUTEGEMM_OK;
}

static int load_once(struct function *function, int device) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  uint64_t bit = device < MAX_DEVICES ? UINT64_C(1) << device : 0;
  if (function->devices & bit) return CUTEGEMM_OK;
  pthread_mutex_lock(&lock);
  int status = load(function, device);
  if (!status) function->devices |= bit;
  pthread_mutex_unlock(&lock);
  return status;
}

/* A call. */

int cutegemm_find(const char *name) {
  for (int i = 0; entries[i].name; ++i)
    if (!strcmp(entries[i].name, name)) return i;
  return -1;
}

static int64_t last_size(const struct entry *entry) {
  return entry->spans[entry->span_count - 1].last;
}

/* Writes the tape for one size, and returns its span, or NULL if the entry has no such size. */
static const struct span *unroll(const struct entry *entry, int64_t size, uint32_t *tape) {
  const struct span *span = entry->spans;
  if (size < span->first || size > last_size(entry)) return NULL;
  for (uint32_t left = entry->span_count; left > 1; left -= left / 2)
    if (span[left / 2].first <= size) span += left / 2;
  memcpy(tape, span->tape, span->words * sizeof *tape);
  for (uint32_t i = 0; i < span->slopes.count; ++i)
    tape[span->slopes.at[i][0]] += span->slopes.at[i][1] * (uint32_t)(size - span->first);
  return span;
}

static uint64_t wide(const uint32_t *words) { return words[0] | (uint64_t)words[1] << 32; }

size_t cutegemm_workspace(int index, int64_t size) {
  uint32_t tape[MAX_WORDS];
  return unroll(&entries[index], size, tape) ? wide(tape + 2 * entries[index].tensors) : 0;
}

size_t cutegemm_most_workspace(int index) { return entries[index].most_workspace; }

static int check_pointers(const struct entry *entry, const uint32_t *tape, void *const *pointers) {
  for (uint32_t i = 0; i <= entry->tensors; ++i) {
    uint64_t start = (uintptr_t)pointers[i], bytes = wide(tape + 2 * i);
    if (!bytes) continue;
    if (!start || start % ALIGNMENT)
      return fail(CUTEGEMM_BAD_POINTER,
                  "%s: %s is at 0x%" PRIx64
                  ": pass GPU memory that is "
                  "aligned to %d bytes",
                  entry->name, entry->names[i], start, ALIGNMENT);
    for (uint32_t j = 0; j < i && i >= entry->inputs; ++j) { /* what is written stands apart */
      uint64_t other = (uintptr_t)pointers[j], other_bytes = wide(tape + 2 * j);
      int in_place = i == entry->inputs && entry->in_place >> j & 1;
      if (in_place && start == other && bytes == other_bytes) continue;
      if (start < other + other_bytes && other < start + bytes)
        return fail(CUTEGEMM_BAD_POINTER, "%s: %s overlaps %s: give it memory of its own",
                    entry->name, entry->names[i], entry->names[j]);
    }
  }
  return CUTEGEMM_OK;
}

/* How far a tape has been played. */
struct cursor {
  uint32_t *at;
  uint32_t maps;
  const struct edit *edit, *end;
};

static int encode(uint32_t *place, struct cursor *cursor) {
  struct map map;
  memcpy(&map, cursor->at, sizeof map);
  cursor->at += sizeof map / sizeof *cursor->at;
  CUDA(cuTensorMapEncodeTiled, place, map.type, map.rank, map.address, map.extents, map.strides,
       map.box, map.steps, map.interleave, map.swizzle, map.promotion, map.fill);
  for (; cursor->edit < cursor->end && cursor->edit->map == cursor->maps; ++cursor->edit)
    place[cursor->edit->word] =
        (place[cursor->edit->word] & cursor->edit->kept) | cursor->edit->set;
  ++cursor->maps;
  return CUTEGEMM_OK;
}

static int play_launch(struct cursor *cursor, int device, void *stream) {
  _Alignas(128) uint32_t maps[MAX_MAPS][32];
  struct attribute attributes[MAX_ATTRIBUTES];
  void *parameters[MAX_PARAMETERS];
  struct launch launch;

  memcpy(&launch, cursor->at, sizeof launch);
  cursor->at += sizeof launch / sizeof *cursor->at;
  struct function *function = &functions[launch.function];
  TRY(load_once(function, device));
  for (uint32_t i = 0; i < launch.attributes; ++i, cursor->at += 4)
    attributes[i] =
        (struct attribute){cursor->at[0], {cursor->at[1], cursor->at[2], cursor->at[3]}};
  for (uint32_t i = 0, map_count = 0; i < function->parameters; ++i) {
    parameters[i] = cursor->at;
    cursor->at += function->words[i];
    if (!function->words[i]) TRY(encode(parameters[i] = maps[map_count++], cursor));
  }

  const uint32_t *grid = launch.grid, *block = launch.block;
  struct configuration configuration = {{grid[0], grid[1], grid[2]},
                                        {block[0], block[1], block[2]},
                                        launch.shared_bytes,
                                        stream,
                                        attributes,
                                        launch.attributes};
  CUDA(cuLaunchKernelEx, &configuration, function->kernel, parameters, NULL);
  return CUTEGEMM_OK;
}

int cutegemm_call(int index, int64_t size, void *const *pointers, size_t workspace_bytes,
                  void *stream) {
  const struct entry *entry = &entries[index];
  uint32_t tape[MAX_WORDS], *at = tape + 2 * entry->tensors;
  int device;

  const struct span *span = unroll(entry, size, tape);
  if (!span)
    return fail(CUTEGEMM_BAD_SIZE,
                "%s: the size is %" PRId64 ", and it was exported for %" PRId64 " to %" PRId64,
                entry->name, size, entry->spans->first, last_size(entry));
  if (workspace_bytes < wide(at))
    return fail(CUTEGEMM_BAD_SIZE, "%s: the workspace has %zu bytes, and needs %" PRIu64,
                entry->name, workspace_bytes, wide(at));
  TRY(check_pointers(entry, tape, pointers));
  for (uint32_t i = 0; i < span->addresses.count; ++i) {
    uint32_t *words = tape + span->addresses.at[i][0];
    uint64_t address = wide(words) + (uintptr_t)pointers[span->addresses.at[i][1]];
    memcpy(words, &address, sizeof address);
  }
  TRY(current_device(&device));
  const struct edit *edits = (const struct edit *)(at + 4);
  struct cursor cursor = {(uint32_t *)(edits + at[2]), 0, edits, edits + at[2]};
  for (uint32_t i = 0; i < at[3]; ++i) TRY(play_launch(&cursor, device, stream));
  return CUTEGEMM_OK;
}

int cutegemm_call_in_parts(int index, int64_t size, void *const *pointers, size_t workspace_bytes,
                           void *stream) {
  const struct entry *entry = &entries[index];
  void *moved[MAX_POINTERS];
  int64_t most = last_size(entry);
  if (size > most && most > ALIGNMENT) most -= most % ALIGNMENT; /* so that every part is aligned */
  moved[entry->tensors] = pointers[entry->tensors];
  for (int64_t done = 0; done < size; done += most) {
    for (uint32_t i = 0; i < entry->tensors; ++i)
      moved[i] = (char *)pointers[i] + done * entry->row_bytes[i];
    int64_t part = size - done < most ? size - done : most;
    TRY(cutegemm_call(index, part, moved, workspace_bytes, stream));
  }
  return CUTEGEMM_OK;
}
