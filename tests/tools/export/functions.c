/* Registers functions, good and bad, with a model that adds one to `reverse(x)`. Prints what each run gives. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static void free_result(DLManagedTensor *result) { free(result->dl_tensor.data); }

static int reverse(void *context, const DLTensor *inputs, int count, DLManagedTensor *result) {
  int64_t size = inputs[0].shape[0];
  float *data = malloc(size * sizeof(float));
  for (int64_t i = 0; i < size; i++) data[i] = ((float *)inputs[0].data)[size - 1 - i] * *(float *)context;
  *result = (DLManagedTensor){inputs[0], NULL, free_result};
  result->dl_tensor.data = data;
  return count - 1;
}

static int misbehave(void *context, const DLTensor *inputs, int count, DLManagedTensor *result) {
  static int64_t shorter[] = {2};
  int fault = *(int *)context;
  result->dl_tensor = inputs[count - 1];
  if (fault == 0) result->dl_tensor.shape = shorter;
  if (fault == 1) result->dl_tensor.dtype.code = kDLInt;
  if (fault == 2) result->dl_tensor.data = NULL;
  return fault == 3 ? 7 : 0;
}

static void run(model_t *model) {
  float x[] = {1, 2, 3};
  int64_t shape[] = {3};
  DLTensor input = {x, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape, NULL, 0};
  DLManagedTensor *output;
  if (model_run(model, &input, &output)) {
    puts(model_last_error());
    return;
  }
  float *y = output->dl_tensor.data;
  printf("%g %g %g\n", y[0], y[1], y[2]);
  output->deleter(output);
}

int main(void) {
  model_t *model = model_open("model.weights", 1);
  float scale = 10;
  run(model);
  if (model_register_function(model, "other", reverse, &scale)) puts(model_last_error());
  for (int fault = 0; fault < 4; fault++) {
    model_register_function(model, "reverse", misbehave, &fault);
    run(model);
  }
  model_register_function(model, "reverse", reverse, &scale);
  run(model);
  model_close(model);
}
