# `make` builds lib@NAME@.so and the example, and `make static` builds lib@NAME@.a.
# Both libraries show only the names in @NAME@.h, so one program can hold several models.

ifeq ($(origin CC),default)
ifneq ($(shell uname -m),@ARCHITECTURE@)
CC = @ARCHITECTURE@-linux-gnu-gcc
endif
endif
CFLAGS ?= -O2 -Wall
OBJCOPY ?= $(shell $(CC) -print-prog-name=objcopy)
OBJECTS = objects/interface.o objects/runtime.o objects/functions.o @KERNEL_OBJECTS@
PUBLIC = $(addprefix @NAME@_,open run last_error close register_function input_names input_types $(addprefix session_,open run fork reset close))

.PHONY: all static clean
all: lib@NAME@.so example
static: lib@NAME@.a

objects/interface.o: @NAME@.c @NAME@.h
	$(CC) $(CPPFLAGS) $(CFLAGS) -fPIC -pthread -c $< -o $@

lib@NAME@.so: $(OBJECTS)
	@echo '{ global: $(addsuffix ;,$(PUBLIC)) local: *; };' > objects/public.map
	@$(CC) $(CFLAGS) $(LDFLAGS) -shared -Wl,-soname,$@ -Wl,--version-script,objects/public.map $^ -pthread -lm -o $@

lib@NAME@.a: $(OBJECTS)
	@$(CC) -r -nostdlib $^ -o objects/whole.o
	$(OBJCOPY) $(addprefix --keep-global-symbol=,$(PUBLIC)) objects/whole.o
	$(AR) rcs $@ objects/whole.o

example: example.c lib@NAME@.so
	$(CC) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) $< ./lib@NAME@.so -Wl,-rpath,'$$ORIGIN' -o $@

clean:
	rm -f example lib@NAME@.so lib@NAME@.a objects/interface.o objects/whole.o objects/public.map
