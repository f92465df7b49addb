/* The passes of y = relu(batch_norm(x) + shortcut) over NHWC rows of 16, 32 or 64 channels. Each
   takes a range of rows, so that a convolution can run it on what it has in the cache. */
#include "vectors.h"

#define ROWS for (long r = start; r < stop; r++)
#define LANES _Pragma("GCC unroll 8") for (int c = 0; c < width; c += VEC)
#define ROW(p) AT(p + r * width + c)
#define ROW_OR_ZERO(p) (p ? ROW(p) : (vec){})
/* Sums are taken in float over a range, and in double beyond. */
#define ADD_TO(sums, a, b) \
    for (int c = 0; c < width; c++) sums[c] += a[c], sums[width + c] += b[c]

INLINE void add_moments(double *sums, const float *x, long start, long stop, int width) {
    float a[64] = {}, b[64] = {};
    ROWS LANES AT(a + c) += ROW(x), AT(b + c) += ROW(x) * ROW(x);
    ADD_TO(sums, a, b);
}

INLINE void activate_rows(float *y, const float *x, const float *shortcut, const float *scale,
                          const float *shift, long start, long stop, int width) {
    ROWS LANES {
        vec z = ROW(x) * AT(scale + c) + AT(shift + c) + ROW_OR_ZERO(shortcut);
        ROW(y) = (vec)(~(z < 0) & (mask)z); /* This order lets a NaN through. */
    }
}

/* g is the gradient before the ReLU, where y's is dy + more. */
INLINE void mask_rows(float *g, double *sums, const float *dy, const float *more, const float *y,
                      const float *x, const float *mean, long start, long stop, int width) {
    float a[64] = {}, b[64] = {};
    ROWS LANES {
        vec kept = ROW(g) = (vec)((ROW(y) > 0) & (mask)(ROW(dy) + ROW_OR_ZERO(more)));
        AT(a + c) += kept, AT(b + c) += kept * (ROW(x) - AT(mean + c));
    }
    ADD_TO(sums, a, b);
}
