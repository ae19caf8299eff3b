/* The model "@NAME@", compiled by relaxvm for @TARGET@.
 *
@SIGNATURE@
 */
#ifndef @NAME@_H
#define @NAME@_H

#include <stdint.h>

#if defined(__has_include)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* As much of DLPack as is needed here. To use your own copy of its header, include that first. */
#if !defined(DLPACK_DLPACK_H_) && !defined(RELAXVM_DLPACK)
#define RELAXVM_DLPACK
typedef enum { kDLCPU = 1 } DLDeviceType;
enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLBool = 6 };
typedef struct { DLDeviceType device_type; int32_t device_id; } DLDevice;
typedef struct { uint8_t code, bits; uint16_t lanes; } DLDataType;
typedef struct {
  void *data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t *shape;
  int64_t *strides; /* in elements; NULL means dense and row-major */
  uint64_t byte_offset;
} DLTensor;
typedef struct DLManagedTensor {
  DLTensor dl_tensor;
  void *manager_ctx;
  void (*deleter)(struct DLManagedTensor *self);
} DLManagedTensor;
#endif

enum { @NAME@_INPUT_COUNT = @INPUT_COUNT@, @NAME@_OUTPUT_COUNT = @OUTPUT_COUNT@ };
enum { @NAME@_SESSION_INPUT_COUNT = @SESSION_INPUT_COUNT@, @NAME@_SESSION_OUTPUT_COUNT = @SESSION_OUTPUT_COUNT@ };

typedef struct @NAME@_t @NAME@_t;
typedef struct @NAME@_session_t @NAME@_session_t;

/* Checks the CPU's features, maps the weights and checks their checksum. With 0 threads, it uses every core that the
 * process may run on. Returns NULL on an error. The file may be replaced while it is open, but not written to. */
@NAME@_t *@NAME@_open(const char *weights_path, int threads);

/* Takes the inputs in the order above. Returns 0 and sets each of `outputs`, or else returns -1 and sets them to NULL.
 * Each output is yours, even after closing: free it with `output->deleter(output)`. An input that is not dense and
 * aligned to its elements is copied. Any number of threads may run one model at once. */
int @NAME@_run(@NAME@_t *model, const DLTensor *inputs, DLManagedTensor **outputs);

/* Why this thread's last failed call failed, in UTF-8. It is valid until another of its calls fails. */
const char *@NAME@_last_error(void);

/* Stops the model's threads and frees its memory. No call may be running. NULL is allowed. */
void @NAME@_close(@NAME@_t *model);

/* A session keeps the model's state between calls, starting from zeros. It must be closed before the model, and used by
 * one thread at a time. Returns NULL on an error. */
@NAME@_session_t *@NAME@_session_open(@NAME@_t *model);

/* Like @NAME@_run, less the inputs and outputs that are state. After an error the state is as it was. */
int @NAME@_session_run(@NAME@_session_t *session, const DLTensor *inputs, DLManagedTensor **outputs);

/* Another session, with a copy of the state. Returns NULL on an error. */
@NAME@_session_t *@NAME@_session_fork(const @NAME@_session_t *session);

/* Resetting goes back to the first state. Both allow NULL. */
void @NAME@_session_reset(@NAME@_session_t *session);
void @NAME@_session_close(@NAME@_session_t *session);

/* A function that the model calls by name. Its inputs are dense, read-only, and valid until it returns. It returns 0
 * after filling in `result`, which is copied at once and then passed to its deleter, if it has one. Any other status
 * fails the run. Each thread that runs the model may call it. */
typedef int (*@NAME@_function_t)(void *context, const DLTensor *inputs, int count, DLManagedTensor *result);

/* No call may be running. Returns 0, or -1 if the model calls no function of that name. */
int @NAME@_register_function(@NAME@_t *model, const char *name, @NAME@_function_t function, void *context);

/* The name and the element type of each input. */
extern const char *const @NAME@_input_names[];
extern const DLDataType @NAME@_input_types[];

#ifdef __cplusplus
}
#endif
#endif
