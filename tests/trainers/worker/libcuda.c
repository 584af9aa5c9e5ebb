/* This fake CUDA driver has two GPUs whose memory is the host's. $FAULT names the way in which it fails. */
#include <stdlib.h>
#include <string.h>

static int current;
static int has(const char *fault) { return getenv("FAULT") && !strcmp(getenv("FAULT"), fault); }

int cuInit(unsigned flags) { if (has("crash")) abort(); return has("fabric") ? 802 : flags != 0; }
int cuGetErrorString(int code, const char **text) {
    *text = code == 802 ? "system not yet initialized" : "uncorrectable ECC error encountered";
    return 0;
}
int cuDeviceGetCount(int *count) { *count = has("hidden") ? 1 : 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = (char *)&current + device; return 0; }
int cuCtxSetCurrent(void *context) { current = (char *)context - (char *)&current; return 0; }
int cuMemAlloc_v2(unsigned long long *address, size_t size) { *address = (size_t)calloc(size, 1); return 0; }
int cuMemsetD32_v2(unsigned long long address, unsigned word, size_t count) {
    for (size_t at = has("forgets"); at < count; at++) ((unsigned *)address)[at] = word;
    return has("ecc") && current == 1 ? 214 : 0;
}
int cuMemcpyDtoH_v2(void *target, unsigned long long address, size_t size) {
    memcpy(target, (void *)address, size);
    return 0;
}
