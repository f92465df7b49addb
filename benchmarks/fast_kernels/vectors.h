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
#define EACH(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < n; i++)

/* out (+)= a b, where a's element (row, i) is at a[row * row_stride + i * inner_stride]. */
INLINE void multiply(float *out, const float *a, const float *b, int rows, int inner, int columns,
                     int row_stride, int inner_stride, int accumulate) {
    /* A block of sums takes half of the vector registers. */
    const int across = columns > VEC ? 2 : 1, down = VEC / across;
    for (int c = 0; c < columns; c += across * VEC)
        for (int r = 0; r < rows; r += down) {
            vec sum[VEC][2];
            float *corner = out + r * columns + c;
            EACH(i, down) EACH(j, across)
                sum[i][j] = accumulate ? AT(corner + i * columns + VEC * j) : (vec){};
#pragma GCC unroll 4
            for (int k = 0; k < inner; k++)
                EACH(i, down) EACH(j, across)
                    sum[i][j] += a[(r + i) * row_stride + k * inner_stride] * AT(b + k * columns + c + VEC * j);
            EACH(i, down) EACH(j, across) AT(corner + i * columns + VEC * j) = sum[i][j];
        }
}
