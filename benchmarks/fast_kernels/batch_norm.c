/* relu(batch_norm(x) + shortcut) in training mode, for NHWC rows of 16, 32 or 64 channels. */
#include <math.h>

#include "vectors.h"

/* Sums are taken in float over this many rows, and in double beyond. */
#define STRETCH 64
#define AHEAD(p) if (c % 16 == 0) __builtin_prefetch(p + r * width + c + 512)
#define LANES _Pragma("GCC unroll 8") for (int c = 0; c < width; c += VEC)
#define ROW(p) AT(p + r * width + c)
#define CHANNELS for (int c = 0; c < width; c++)
#define STRETCHES for (long start = 0; start < rows; start += STRETCH)
#define ROWS for (long r = start; r < start + STRETCH && r < rows; r++)
typedef float *restrict Out;
typedef const float *restrict In;

INLINE void forward(Out y, Out mean, Out variance, In x, In shortcut, In weight, In bias,
                    float eps, long rows, int width) {
    double sum[64] = {}, squares[64] = {};
    float scale[64], shift[64];
    STRETCHES {
        float a[64] = {}, b[64] = {};
        ROWS LANES {
            AHEAD(x);
            AT(a + c) += ROW(x), AT(b + c) += ROW(x) * ROW(x);
        }
        CHANNELS sum[c] += a[c], squares[c] += b[c];
    }
    CHANNELS {
        mean[c] = sum[c] / rows;
        variance[c] = fmax(0, squares[c] / rows - sum[c] / rows * sum[c] / rows);
        scale[c] = weight[c] / sqrtf(variance[c] + eps);
        shift[c] = bias[c] - mean[c] * scale[c];
    }
    for (long r = 0; r < rows; r++) LANES {
        vec z = ROW(x) * AT(scale + c) + AT(shift + c) + (shortcut ? ROW(shortcut) : (vec){});
        ROW(y) = (vec)(~(z < 0) & (mask)z); /* This order lets a NaN through. */
    }
}

INLINE void backward(float *dx, Out d_shortcut, Out d_weight, Out d_bias, In dy, In y, In x, In mean,
                     In inverse_std, In weight, long rows, int width) {
    double sum[64] = {}, products[64] = {};
    float scale[64], slope[64], shift[64];
    float *masked = d_shortcut ? d_shortcut : dx;
    STRETCHES {
        float a[64] = {}, b[64] = {};
        ROWS LANES {
            AHEAD(x);
            AHEAD(y);
            AHEAD(dy);
            AHEAD(masked);
            vec g = ROW(masked) = (vec)((ROW(y) > 0) & (mask)ROW(dy));
            AT(a + c) += g, AT(b + c) += g * (ROW(x) - AT(mean + c));
        }
        CHANNELS sum[c] += a[c], products[c] += b[c];
    }
    CHANNELS {
        d_bias[c] = sum[c], d_weight[c] = products[c] * inverse_std[c];
        scale[c] = weight[c] * inverse_std[c];
        slope[c] = -scale[c] * d_weight[c] * inverse_std[c] / rows;
        shift[c] = -scale[c] * d_bias[c] / rows - slope[c] * mean[c];
    }
    for (long r = 0; r < rows; r++) LANES
        ROW(dx) = ROW(masked) * AT(scale + c) + ROW(x) * AT(slope + c) + AT(shift + c);
}

void normalise(Out y, Out mean, Out variance, In x, In shortcut, In weight, In bias, float eps,
               int rows, int width) {
    BY_WIDTH(forward, y, mean, variance, x, shortcut, weight, bias, eps, rows);
}

void normalise_backward(Out dx, Out d_shortcut, Out d_weight, Out d_bias, In dy, In y, In x,
                        In mean, In inverse_std, In weight, int rows, int width) {
    BY_WIDTH(backward, dx, d_shortcut, d_weight, d_bias, dy, y, x, mean, inverse_std, weight, rows);
}
