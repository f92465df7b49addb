/* The gradients of a 3x3 convolution with stride 2 and padding 1 that doubles the channels, and of
   the shortcut beside it. Each of the nine taps is a matrix product over 64 output pixels. */
#include <string.h>

#include "vectors.h"

#define PIXELS 64
/* Each output pixel p whose tap falls inside the image, with the offset that it falls on. */
#define EACH_TAPPED \
    for (int p = 0; p < PIXELS; p++) \
        for (int i = (first + p) / half * 2 + tap / 3 - 1, j = (first + p) % half * 2 + tap % 3 - 1, \
                 at = (i * side + j) * width, c = 0; \
             i >= 0 && j >= 0 && c < width; c += VEC)

INLINE void one_image(float *dy, float *d_taps, const float *dz, const float *d_shortcut,
                      const float *y, const float *taps, int side, int width) {
    const int half = side / 2, wide = 2 * width;
    float rows[PIXELS * 32] __attribute__((aligned(64)));
    memset(dy, 0, side * side * width * sizeof(float));
    for (int first = 0; first < half * half; first += PIXELS)
        for (int tap = 0; tap < 9; tap++) {
            memset(rows, 0, PIXELS * width * sizeof(float));
            EACH_TAPPED AT(rows + p * width + c) = AT(y + at + c);
            multiply(d_taps + tap * width * wide, rows, dz + first * wide, width, PIXELS, wide, 1, width, 1);
            multiply(rows, dz + first * wide, taps + tap * width * wide, PIXELS, wide, width, wide, 1, 0);
            EACH_TAPPED AT(dy + at + c) += AT(rows + p * width + c);
            if (tap == 4) EACH_TAPPED AT(dy + at + c) += AT(d_shortcut + (first + p) * wide + width / 2 + c);
        }
}

/* d_taps starts as zeros. The input is 32 pixels a side with 16 channels, or 16 with 32. */
void downsample_backward(float *dy, float *d_taps, const float *dz, const float *d_shortcut,
                         const float *y, const float *taps, int images, int side, int width) {
    for (long n = 0, size = side * side * width; n < images * size; n += size)
        if (width == 16) one_image(dy + n, d_taps, dz + n / 2, d_shortcut + n / 2, y + n, taps, 32, 16);
        else one_image(dy + n, d_taps, dz + n / 2, d_shortcut + n / 2, y + n, taps, 16, 32);
}
