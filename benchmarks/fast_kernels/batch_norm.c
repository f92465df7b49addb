/* Batch normalisation's passes over whole tensors, where no convolution carries them. */
#include "pointwise.h"

#define IN_RANGES(pass, ...) \
    for (long start = 0; start < rows; start += 64) \
        BY_WIDTH(pass, __VA_ARGS__, start, start + 64 < rows ? start + 64 : rows)

void moments(double *sums, const float *x, int rows, int width) { IN_RANGES(add_moments, sums, x); }

void activate(float *y, const float *x, const float *shortcut, const float *scale,
              const float *shift, int rows, int width) {
    BY_WIDTH(activate_rows, y, x, shortcut, scale, shift, 0, rows);
}

void activate_backward(float *g, double *sums, const float *dy, const float *y, const float *x,
                       const float *mean, int rows, int width) {
    IN_RANGES(mask_rows, g, sums, dy, 0, y, x, mean);
}

/* Last row first, since the end is still in the cache. dx may be g. */
void normalise_backward(float *dx, const float *g, const float *x, const float *scale,
                        const float *slope, const float *shift, int rows, int width) {
    for (long r = rows - 1; r >= 0; r--)
        for (int c = width - VEC; c >= 0; c -= VEC)
            ROW(dx) = ROW(g) * AT(scale + c) + ROW(x) * AT(slope + c) + AT(shift + c);
}
