
/* The functions that the model calls by name. */

int @NAME@_register_function(@NAME@_t *model, const char *name, @NAME@_function_t function, void *context) {
  if (!model || !name) return fail("the model or the function's name is NULL");
  for (int i = 0; *function_names[i]; i++)
    if (!strcmp(function_names[i], name)) {
      model->registered[i].function = function;
      model->registered[i].context = context;
      return 0;
    }
  return fail("the model calls no function named '%s'", name);
}

/* The caller keeps a dense copy, since the compiled code may fail before it has made its own. */
static int keep_result(Caller *caller, View *view, const DLTensor *result, const char *name) {
  const ElementType *type = element_type(result->dtype);
  if (!type->name) return fail("the result of '%s' has an unknown type", name);
  view->allocation = NULL;
  if (view_tensor(view, result, type, "the result of", name)) return -1;
  if (!view->allocation && view->data) {
    size_t size = type->dlpack.bits / 8;
    for (int axis = 0; axis < view->rank; axis++) size *= view->shape[axis];
    if (!(view->allocation = malloc(size))) return fail("cannot allocate %zu bytes", size);
    view->data = memcpy(view->allocation, view->data, size);
  }
  free(caller->result);
  caller->result = view->allocation;
  return 0;
}

static int call_function(Caller *caller, int number, int count, View *views) {
  const char *name = function_names[number];
  @NAME@_function_t function = caller->model->registered[number].function;
  if (!function) return fail("the function '%s' is not registered; give it to @NAME@_register_function", name);
  DLTensor inputs[count + 1];
  for (int i = 0; i < count; i++) {
    DLDataType dtype = element_types[views[i].type >> TYPE_NUMBER_SHIFT].dlpack;
    inputs[i] = (DLTensor){views[i].data, {kDLCPU, 0}, (int32_t)views[i].rank, dtype, views[i].shape, NULL, 0};
  }
  DLManagedTensor result = {0};
  int status = function(caller->model->registered[number].context, inputs, count, &result);
  if (status) return fail("the function '%s' failed with status %d", name, status);
  status = keep_result(caller, &views[count], &result.dl_tensor, name);
  if (result.deleter) result.deleter(&result);
  return status;
}

static int64_t call_registered(int64_t *machine, int64_t call, int64_t count, View *views) {
  const CallSite *site = call_sites;
  while (site->call >= 0 && site->call != call) site++;
  if (!call_function((Caller *)((char *)machine - offsetof(Caller, machine)), site->function, count, views)) return 1;
  snprintf((char *)&machine[MACHINE_MESSAGE], 2 * sizeof last_error, "%.4000s: %s", site->node, last_error);
  return 0;
}
