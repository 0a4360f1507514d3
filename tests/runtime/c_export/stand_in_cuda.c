/* Stands in for libcuda.so: a card with 132 multiprocessors, which runs nothing and prints what it is asked to. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

typedef struct { unsigned grid[3], block[3], shared; void *stream, *attributes; unsigned attribute_count; } config;
enum { ATTRIBUTE_WORDS = 18 }; /* a CUlaunchAttribute: its id, padding, and 64 bytes of value */
extern const int argument_sizes[]; /* the test's, from the PTX; a zero ends them */

int cuCtxGetDevice(int *device) { *device = 3; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 132; return attribute != 16 || device != 3; }
int cuFuncSetAttribute(void *function, int attribute, int value) { return !printf("set %d %d\n", attribute, value); }
int cuModuleGetFunction(void **function, void *module, const char *name) { return !printf("function %s\n", name); }
int cuModuleGetGlobal_v2(unsigned long long *address, size_t *size, void *module, const char *name) {
    *address = 0x7000;
    return strcmp(name, "map_base");
}
/* As a driver that is older than the assembler, it takes only PTX. */
int cuModuleLoadData(void **module, const void *image) { return strstr(image, ".target sm_") ? 0 : 200; }
int cuModuleUnload(void *module) { return 0; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, void *f, int threads, size_t s) { *blocks = 1; return 0; }
int cuOccupancyMaxActiveClusters(int *clusters, void *f, const config *c) { *clusters = 120 / c->grid[0]; return 0; }

int cuTensorMapEncodeTiled(uint64_t *map, int element, uint32_t rank, void *base, const uint64_t *extents,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                           int swizzle, int promotion, int fill) {
    uint64_t fields[16] = {element, (uintptr_t)base, swizzle, promotion, extents[0], extents[1], extents[2], extents[3],
                           strides[0], strides[1], strides[2], box[0], box[1], box[2], box[3]};
    memcpy(map, fields, sizeof fields);
    return (uintptr_t)map % 64 || rank != 4 || steps[0] * steps[1] * steps[2] * steps[3] != 1 || interleave || fill;
}

int cuLaunchKernelEx(const config *c, void *function, unsigned char **arguments, void **extra) {
    printf("launch %u %u %u %u %u %p", c->grid[0], c->grid[1], c->grid[2], c->block[0], c->shared, c->stream);
    for (int n = 0; argument_sizes[n]; n++)
        for (int byte = 0; byte < argument_sizes[n]; byte++) printf(byte ? "%02x" : " %02x", arguments[n][byte]);
    for (unsigned n = 0, *attribute = c->attributes; n < c->attribute_count; n++, attribute += ATTRIBUTE_WORDS)
        printf("\nattribute %u %u %u %u", attribute[0], attribute[2], attribute[3], attribute[4]);
    return !printf("\n");
}
