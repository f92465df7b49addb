/* 3x3 convolution, stride 1 and padding 1, by Winograd's F(4x4, 3x3) (Lavin and Gray, arXiv
   1509.09308). Images are NHWC with sides that 4 divides, and channels that 16 divides. */
#include <stdlib.h>
#include <string.h>

#include "vectors.h"

#define TILES 16
/* The odd stride keeps the 36 planes out of each other's cache sets. */
#define PLANE(channels) (TILES * (channels) + 16)
#define EACH(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < n; i++)

INLINE void input_transform(vec *d, int s) {
    vec a = d[4 * s] - 4 * d[2 * s], b = d[3 * s] - 4 * d[s];
    vec c = d[4 * s] - d[2 * s], e = d[3 * s] - d[s];
    d[0] = 4 * (d[0] - d[2 * s]) + c;
    d[5 * s] = d[5 * s] - d[3 * s] - 4 * e;
    d[s] = a + b, d[2 * s] = a - b, d[3 * s] = c + 2 * e, d[4 * s] = c - 2 * e;
}

INLINE void input_adjoint(vec *d, int s) {
    vec a = d[s] + d[2 * s], b = d[s] - d[2 * s];
    vec c = d[0] + d[3 * s] + d[4 * s], e = 2 * (d[3 * s] - d[4 * s]) - 4 * d[5 * s];
    d[0] *= 4;
    d[s] = -4 * b - e, d[2 * s] = -4 * a - c - d[0], d[3 * s] = b + e - d[5 * s], d[4 * s] = a + c;
}

INLINE void output_transform(vec *m, int s) {
    vec a = m[s] + m[2 * s], b = m[s] - m[2 * s];
    vec c = m[3 * s] + m[4 * s], e = m[3 * s] - m[4 * s];
    m[0] += a + c, m[s] = b + 2 * e, m[2 * s] = a + 4 * c, m[3 * s] = b + 8 * e + m[5 * s];
}

INLINE void output_adjoint(vec *m, int s) {
    vec a = m[0] + m[2 * s], b = m[s] + m[3 * s];
    vec c = m[0] + 4 * m[2 * s], e = 2 * m[s] + 8 * m[3 * s];
    m[5 * s] = m[3 * s];
    m[s] = a + b, m[2 * s] = a - b, m[3 * s] = c + e, m[4 * s] = c - e;
}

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

/* One plane's share of the next tiles' pixels, fetched while the multiplier is busy. */
INLINE void fetch_next(const float *image, int first, int plane, int width) {
    const float *next = image + ((first + TILES) * 16L + plane * TILES / 2) * width;
    for (int i = 0; i < TILES / 2 * width; i += 16) __builtin_prefetch(next + i, 0, 2);
}

/* Each tile of a batch of them, with the offset of its first pixel. */
#define EACH_TILE(channels) \
    for (int t = 0; t < count; t++) \
        for (long across = side / 4, top = (first + t) / across % across * 4, \
                  left = (first + t) % across * 4, \
                  corner = ((first + t) / across * 4 * side + left) * channels, c = 0; \
             c < channels; c += VEC)
#define INSIDE(i, j) \
    ((i > 0 || top) && (j > 0 || left) && (i < 5 || top + 4 < side) && (j < 5 || left + 4 < side))
#define PIXEL(image, i, j, channels) AT(image + corner + ((i) * side + (j)) * channels + c)
#define CELL(planes, i, j, channels) AT(planes + (6 * i + j) * PLANE(channels) + t * channels + c)

INLINE void gather_inputs(float *v, const float *x, int first, int count, int side, int width) {
    EACH_TILE(width) {
        vec d[36];
        (void)top;
        EACH(j, 6) {
            EACH(i, 6) d[6 * i + j] = INSIDE(i, j) ? PIXEL(x, i - 1, j - 1, width) : (vec){};
            input_transform(d + j, 6);
        }
        EACH(i, 6) {
            input_transform(d + 6 * i, 1);
            EACH(j, 6) CELL(v, i, j, width) = d[6 * i + j];
        }
    }
}

INLINE void forward(float *y, const float *x, const float *u, int images, int side, int width) {
    float *v = aligned_alloc(64, 72 * PLANE(width) * sizeof(float)), *m = v + 36 * PLANE(width);
    memset(v, 0, 36 * PLANE(width) * sizeof(float));
    for (int first = 0, total = images * side * side / 16; first < total; first += TILES) {
        int count = total - first < TILES ? total - first : TILES;
        gather_inputs(v, x, first, count, side, width);
        for (int p = 0; p < 36; p++) {
            fetch_next(x, first, p, width);
            fetch_next(y, first - TILES, p, width);
            multiply(m + p * PLANE(width), v + p * PLANE(width), u + p * width * width, TILES,
                     width, width, width, 1, 0);
        }
        EACH_TILE(width) {
            vec d[36];
            (void)top;
            EACH(j, 6) {
                EACH(i, 6) d[6 * i + j] = CELL(m, i, j, width);
                output_transform(d + j, 6);
            }
            EACH(i, 4) {
                output_transform(d + 6 * i, 1);
                EACH(j, 4) PIXEL(y, i, j, width) = d[6 * i + j];
            }
        }
    }
    free(v);
}

/* du starts as zeros. ut is u with each plane transposed. */
INLINE void backward(float *dx, float *du, const float *dy, const float *x, const float *ut,
                     int images, int side, int width) {
    float *v = aligned_alloc(64, 72 * PLANE(width) * sizeof(float)), *m = v + 36 * PLANE(width);
    memset(v, 0, 72 * PLANE(width) * sizeof(float));
    for (int first = 0, total = images * side * side / 16; first < total; first += TILES) {
        int count = total - first < TILES ? total - first : TILES;
        gather_inputs(v, x, first, count, side, width);
        EACH_TILE(width) {
            vec d[36];
            (void)top;
            EACH(j, 4) {
                EACH(i, 4) d[6 * i + j] = PIXEL(dy, i, j, width);
                output_adjoint(d + j, 6);
            }
            EACH(i, 6) {
                output_adjoint(d + 6 * i, 1);
                EACH(j, 6) CELL(m, i, j, width) = d[6 * i + j];
            }
        }
        for (int p = 0; p < 36; p++) {
            float *vp = v + p * PLANE(width), *mp = m + p * PLANE(width);
            fetch_next(x, first, p, width);
            fetch_next(dy, first, p, width);
            multiply(du + p * width * width, vp, mp, width, count, width, 1, width, 1);
            fetch_next(dx, first - TILES, p, width);
            multiply(vp, mp, ut + p * width * width, TILES, width, width, width, 1, 0);
        }
        EACH_TILE(width) {
            vec d[36];
            EACH(j, 6) {
                EACH(i, 6) d[6 * i + j] = CELL(v, i, j, width);
                input_adjoint(d + j, 6);
            }
            EACH(i, 6) {
                input_adjoint(d + 6 * i, 1);
                EACH(j, 6) if (INSIDE(i, j)) {
                    /* Tiles come in reading order, so only these pixels have been written. */
                    if ((i < 2 && top) || (j < 2 && left)) d[6 * i + j] += PIXEL(dx, i - 1, j - 1, width);
                    PIXEL(dx, i - 1, j - 1, width) = d[6 * i + j];
                }
            }
        }
    }
    free(v);
}

void convolve(float *y, const float *x, const float *u, int images, int side, int width) {
    BY_WIDTH(forward, y, x, u, images, side);
}

void convolve_backward(float *dx, float *du, const float *dy, const float *x, const float *ut,
                       int images, int side, int width) {
    BY_WIDTH(backward, dx, du, dy, x, ut, images, side);
}
