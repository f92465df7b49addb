#ifdef __AVX512F__
#define VEC 16
#else
#define VEC 8
#endif
typedef float vec __attribute__((vector_size(4 * VEC), aligned(4)));
typedef int mask __attribute__((vector_size(4 * VEC)));
#define AT(p) (*(vec *)(p))
#define INLINE static inline __attribute__((always_inline))
/* A constant width lets the compiler fold the strides. */
#define BY_WIDTH(call, ...) \
    width == 16 ? call(__VA_ARGS__, 16) : width == 32 ? call(__VA_ARGS__, 32) : call(__VA_ARGS__, 64)
