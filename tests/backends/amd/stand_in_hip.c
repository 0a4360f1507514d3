/* Stands in for libamdhip64.so. It runs nothing, and hands each call that matters to the test. */

int (*on_load)(const void *image);
int (*on_launch)(void *function, unsigned *shape, void *stream, void **arguments);
int device;
char requested[256];

int hipGetDevice(int *current) { *current = device; return 0; }
int hipSetDevice(int chosen) { device = chosen; return 0; }
int hipModuleLoadData(void **module, const void *image) { *module = &on_load; return on_load(image); }

int hipModuleUnload(void *module) { return module == &on_load ? 0 : 400; }

int hipModuleGetFunction(void **function, void *module, const char *name) {
    for (int n = 0; n < 255 && (requested[n] = name[n]); n++) {}
    *function = requested;
    return module == &on_load ? 0 : 400;
}

int hipModuleLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned threads_x, unsigned threads_y,
                          unsigned threads_z, unsigned shared, void *stream, void **arguments, void **extra) {
    unsigned shape[] = {x, y, z, threads_x, threads_y, threads_z, shared};
    return extra ? 1 : on_launch(function, shape, stream, arguments);
}
