/* Opens the model, and passes DLPack's tensors to and from its compiled code. */
#define _GNU_SOURCE
#include "@NAME@.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

typedef struct { int64_t code; const char *name; DLDataType dlpack; } ElementType;
typedef struct { int input, rank, first_size, is_cache, update, first_row; } State; /* -1 stands for none */
typedef struct { int input; int64_t number; } Size; /* a size, or if there is an input, one of its axes */
typedef struct { const char *name; unsigned leaf, subleaf, reg, bit, saved_state; } Feature;
typedef struct { int64_t call; int function; const char *node; } CallSite;

@TABLES@

/* The runtime, in objects/runtime.o. */
typedef struct { void *data, *allocation; int64_t type, rank, shape[MAX_RANK]; } View;
typedef struct { void (*function)(void); int64_t input_count, output_count; } Request;
void rvm_initialize_pool(void *pool, int64_t threads);
void rvm_start_workers(void *pool);
void rvm_stop_workers(void *pool);
int64_t rvm_call_from_c(void *machine, const Request *request, View *views);
void rvm_release_allocation(void *allocation);
void rvm_release_machine(void *machine);

enum { INPUTS = @NAME@_INPUT_COUNT, OUTPUTS = @NAME@_OUTPUT_COUNT };

typedef struct {
  DLManagedTensor managed;
  int64_t shape[MAX_RANK];
} Output;

/* What one caller needs. It is kept for the next, with the memory for intermediates. */
typedef struct Caller {
  struct Caller *next;
  const @NAME@_t *model;
  void *result; /* of the last registered function that it called */
  View views[INPUTS + (OUTPUTS > STEP_OUTPUTS ? OUTPUTS : STEP_OUTPUTS)];
  int64_t machine[MACHINE_WORDS];
} Caller;

struct @NAME@_t {
  char *weights;
  const void *constants[CONSTANT_COUNT + 1];
  int64_t draws[STREAM_COUNT + 1];
  void *pool;
  int threads;
  pid_t process; /* that has the pool's workers */
  pthread_mutex_t lock;
  Caller *idle;
  struct { @NAME@_function_t function; void *context; } registered[FUNCTION_COUNT + 1];
};

static int64_t call_registered(int64_t *machine, int64_t call, int64_t count, View *views);

static _Thread_local char last_error[4096];

__attribute__((format(printf, 1, 2))) static int fail(const char *format, ...) {
  va_list args;
  va_start(args, format);
  vsnprintf(last_error, sizeof last_error, format, args);
  va_end(args);
  return -1;
}

const char *@NAME@_last_error(void) { return last_error; }

static int has_feature(const Feature *feature) {
#ifdef __x86_64__
  unsigned r[4], state = 0, high;
  if (__get_cpuid(1, &r[0], &r[1], &r[2], &r[3]) && r[2] & bit_OSXSAVE)
    __asm__ volatile("xgetbv" : "=a"(state), "=d"(high) : "c"(0));
  if ((state & feature->saved_state) != feature->saved_state) return 0; /* the system does not save those registers */
  return __get_cpuid_count(feature->leaf, feature->subleaf, &r[0], &r[1], &r[2], &r[3]) &&
         r[feature->reg] >> feature->bit & 1;
#else
  return getauxval(feature->leaf) >> feature->bit & 1;
#endif
}

static int check_cpu(void) {
  char missing[1024] = "";
  for (const Feature *feature = features; feature->name; feature++)
    if (!has_feature(feature)) strcat(strcat(missing, *missing ? ", " : ""), feature->name);
  if (*missing) return fail("the model was compiled for '%s', but this CPU lacks %s", TARGET, missing);
  if (USES_TILES && syscall(REQUEST_TILES))
    return fail("the model was compiled for '%s', but the system does not let this process use AMX", TARGET);
  return 0;
}

/* zlib's CRC-32, eight bytes at a time. The size is a multiple of that. */
static uint32_t checksum(const char *data, size_t size) {
  uint32_t table[8][256], crc = ~0u;
  for (uint32_t byte = 0; byte < 256; byte++) {
    uint32_t value = byte;
    for (int shifts = 1; shifts <= 64; shifts++) {
      value = value >> 1 ^ (value & 1 ? 0xEDB88320 : 0);
      if (shifts % 8 == 0) table[shifts / 8 - 1][byte] = value;
    }
  }
  for (size_t at = 0; at < size; at += 8) {
    uint64_t w;
    memcpy(&w, data + at, 8);
    w ^= crc;
    crc = table[7][w & 255] ^ table[6][w >> 8 & 255] ^ table[5][w >> 16 & 255] ^ table[4][w >> 24 & 255] ^
          table[3][w >> 32 & 255] ^ table[2][w >> 40 & 255] ^ table[1][w >> 48 & 255] ^ table[0][w >> 56];
  }
  return ~crc;
}

static int map_weights(@NAME@_t *model, const char *path) {
  struct stat status;
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return fail("cannot read '%s': %s", path, strerror(errno));
  int has_size = fstat(file, &status) == 0 && S_ISREG(status.st_mode) && status.st_size == WEIGHTS_SIZE;
  void *weights = has_size ? mmap(NULL, WEIGHTS_SIZE, PROT_READ, MAP_SHARED, file, 0) : NULL;
  int cause = errno;
  close(file);
  if (!has_size) return fail("'%s' is not this model's weights, which are a file of %lld bytes", path, WEIGHTS_SIZE);
  if (weights == MAP_FAILED) return fail("cannot map '%s': %s", path, strerror(cause));
  model->weights = weights;
  if (checksum(weights, WEIGHTS_SIZE) != WEIGHTS_CHECKSUM)
    return fail("'%s' is damaged, or is another model's: its checksum does not match", path);
  for (int i = 0; i < CONSTANT_COUNT; i++) model->constants[i] = model->weights + constant_offsets[i];
  return 0;
}

static int start_pool(@NAME@_t *model, int threads) {
  cpu_set_t cores;
  if (threads == 0) threads = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
  if (threads < 0 || threads > MAX_THREADS) return fail("threads must be from 0 to %d, not %d", MAX_THREADS, threads);
  model->pool = aligned_alloc(64, POOL_SIZE + threads * SHARE_SIZE);
  if (!model->pool) return fail("out of memory");
  model->threads = threads;
  model->process = getpid();
  rvm_initialize_pool(model->pool, threads);
  rvm_start_workers(model->pool);
  return 0;
}

@NAME@_t *@NAME@_open(const char *weights_path, int threads) {
  @NAME@_t *model = weights_path ? calloc(1, sizeof *model) : NULL;
  if (!model) {
    fail(weights_path ? "out of memory" : "the path of the weights is NULL");
    return NULL;
  }
  pthread_mutex_init(&model->lock, NULL);
  if (check_cpu() || map_weights(model, weights_path) || start_pool(model, threads)) {
    @NAME@_close(model);
    return NULL;
  }
  return model;
}

void @NAME@_close(@NAME@_t *model) {
  if (!model) return;
  if (model->pool && model->process == getpid()) rvm_stop_workers(model->pool);
  for (Caller *caller = model->idle, *next; caller; caller = next) {
    next = caller->next;
    rvm_release_machine(caller->machine);
    free(caller->result);
    free(caller);
  }
  if (model->weights) munmap(model->weights, WEIGHTS_SIZE);
  pthread_mutex_destroy(&model->lock);
  free(model->pool);
  free(model);
}

static Caller *acquire_caller(@NAME@_t *model) {
  pthread_mutex_lock(&model->lock);
  if (model->threads > 1 && model->process != getpid()) { /* a forked child has no workers */
    model->process = getpid();
    rvm_initialize_pool(model->pool, model->threads);
  }
  Caller *caller = model->idle;
  if (caller) model->idle = caller->next;
  pthread_mutex_unlock(&model->lock);
  if (!caller && (caller = calloc(1, sizeof *caller))) {
    caller->model = model;
    caller->machine[MACHINE_RUN_OFFLOADED] = (intptr_t)call_registered;
    caller->machine[MACHINE_POOL] = (intptr_t)model->pool;
    caller->machine[MACHINE_KERNELS] = (intptr_t)kernels;
    caller->machine[MACHINE_CONSTANTS] = (intptr_t)model->constants;
    caller->machine[MACHINE_DRAWS] = (intptr_t)model->draws;
    caller->machine[MACHINE_MEMORY_LIMIT] = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  }
  return caller;
}

static void release_caller(@NAME@_t *model, Caller *caller) {
  for (int i = 0; i < INPUTS; i++) free(caller->views[i].allocation);
  pthread_mutex_lock(&model->lock);
  caller->next = model->idle;
  model->idle = caller;
  pthread_mutex_unlock(&model->lock);
}

static int is_same_type(DLDataType a, DLDataType b) { return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes; }

/* For an unknown type, the entry that ends the table. */
static const ElementType *element_type(DLDataType dlpack) {
  const ElementType *type = element_types;
  while (type->name && !is_same_type(type->dlpack, dlpack)) type++;
  return type;
}

static const char *type_name(DLDataType dlpack) {
  const ElementType *type = element_type(dlpack);
  return type->name ? type->name : "unknown";
}

static int is_dense(const DLTensor *tensor) {
  int64_t stride = 1;
  for (int axis = tensor->ndim - 1; tensor->strides && axis >= 0; stride *= tensor->shape[axis--])
    if (tensor->shape[axis] != 1 && tensor->strides[axis] != stride) return 0;
  return 1;
}

static void copy_dense(char *to, const char *from, const DLTensor *tensor, int64_t count, int64_t item_size) {
  for (int64_t index = 0; index < count; index++) {
    int64_t offset = tensor->strides ? 0 : index, rest = index;
    for (int axis = tensor->ndim - 1; tensor->strides && axis >= 0; rest /= tensor->shape[axis--])
      offset += rest % tensor->shape[axis] * tensor->strides[axis];
    memcpy(to + index * item_size, from + offset * item_size, item_size);
  }
}

/* Messages call the tensor `role 'name'`. The compiled code checks the shape. */
static int view_tensor(View *view, const DLTensor *tensor, const ElementType *type, const char *role, const char *name) {
  int64_t item_size = type->dlpack.bits / 8, size = item_size;
  if (tensor->device.device_type != kDLCPU) return fail("%s '%s' is not in the CPU's memory", role, name);
  if (!is_same_type(tensor->dtype, type->dlpack))
    return fail("%s '%s' has type %s, but the model needs %s", role, name, type_name(tensor->dtype), type->name);
  if (tensor->ndim < 0 || tensor->ndim > MAX_RANK) return fail("%s '%s' cannot have %d axes", role, name, tensor->ndim);
  if (tensor->ndim && !tensor->shape) return fail("%s '%s' has no shape", role, name);
  for (int axis = 0; axis < tensor->ndim; axis++) {
    view->shape[axis] = tensor->shape[axis];
    if (tensor->shape[axis] < 0 || __builtin_mul_overflow(size, tensor->shape[axis], &size))
      return fail("%s '%s' cannot have a size of %lld on axis %d", role, name, (long long)tensor->shape[axis], axis);
  }
  if (size && !tensor->data) return fail("%s '%s' has no data", role, name);
  view->data = size ? (char *)tensor->data + tensor->byte_offset : NULL;
  view->type = type->code;
  view->rank = tensor->ndim;
  if (size && (!is_dense(tensor) || (uintptr_t)view->data % item_size)) {
    if (!(view->allocation = malloc(size))) return fail("cannot allocate %lld bytes", (long long)size);
    copy_dense(view->allocation, view->data, tensor, size / item_size, item_size);
    view->data = view->allocation;
  }
  return 0;
}

static int receive(View *view, const DLTensor *tensor, int number) {
  return view_tensor(view, tensor, &element_types[input_types[number]], "input", @NAME@_input_names[number]);
}

static void free_output(DLManagedTensor *output) {
  rvm_release_allocation(output->manager_ctx);
  free(output);
}

static void deliver(Output *output, const View *view) {
  memcpy(output->shape, view->shape, view->rank * sizeof(int64_t));
  DLDataType dtype = element_types[view->type >> TYPE_NUMBER_SHIFT].dlpack;
  DLTensor tensor = {view->data, {kDLCPU, 0}, (int32_t)view->rank, dtype, output->shape, NULL, 0};
  output->managed = (DLManagedTensor){tensor, view->allocation, free_output};
}

/* The caller's views hold the inputs. The first `count` results become outputs. */
static int call(Caller *caller, const Request *request, DLManagedTensor **outputs, int count) {
  int status = 0;
  for (int i = 0; i < count && !status; i++)
    if (!(outputs[i] = malloc(sizeof(Output)))) status = fail("out of memory");
  if (!status && !rvm_call_from_c(caller->machine, request, caller->views))
    status = fail("%s", (const char *)&caller->machine[MACHINE_MESSAGE]);
  for (int i = 0; i < count; i++) {
    if (status) {
      free(outputs[i]);
      outputs[i] = NULL;
    } else {
      deliver((Output *)outputs[i], &caller->views[INPUTS + i]);
    }
  }
  return status;
}

int @NAME@_run(@NAME@_t *model, const DLTensor *inputs, DLManagedTensor **outputs) {
  static const Request request = {MAIN_FUNCTION, INPUTS, OUTPUTS};
  for (int i = 0; outputs && i < OUTPUTS; i++) outputs[i] = NULL;
  if (!model || (INPUTS > 0 && !inputs) || !outputs) return fail("the model, the inputs or the outputs are NULL");
  Caller *caller = acquire_caller(model);
  if (!caller) return fail("out of memory");
  View *views = caller->views;
  int status = 0;
  for (int i = 0; i < INPUTS; i++) {
    views[i].allocation = NULL;
    if (!status) status = receive(&views[i], &inputs[i], i);
  }
  if (!status) status = call(caller, &request, outputs, OUTPUTS);
  release_caller(model, caller);
  return status;
}
