/* 3x3 convolution, stride 1 and padding 1, by Winograd's F(4x4, 3x3) (Lavin and Gray, arXiv
   1509.09308). Images are NHWC with sides that 4 divides, and channels that 16 divides.
   The activation that feeds it is done on the way, which saves most passes over memory. */
#include <stdlib.h>
#include <string.h>

#include "pointwise.h"

#define TILES 16
/* The odd stride keeps the 36 planes out of each other's cache sets. */
#define PLANE(channels) (TILES * (channels) + 16)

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

/* One plane's share of the next tiles' pixels, fetched while the multiplier is busy. */
INLINE void fetch_next(const float *image, int first, int plane, int width) {
    if (!image) return;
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

/* y = relu(x * scale + shift + shortcut), z is its convolution, and sums are z's moments. */
INLINE void forward(float *y, float *z, double *sums, const float *x, const float *shortcut,
                    const float *scale, const float *shift, const float *u, int images, int side,
                    int width) {
    float *v = aligned_alloc(64, 72 * PLANE(width) * sizeof(float)), *m = v + 36 * PLANE(width);
    memset(v, 0, 36 * PLANE(width) * sizeof(float));
    for (int first = 0, total = images * side * side / 16; first < total; first += TILES) {
        int count = total - first < TILES ? total - first : TILES;
        long start = first * 16L, stop = start + count * 16;
        /* Tiles read one line of pixels beyond their own. */
        activate_rows(y, x, shortcut, scale, shift, first ? start + side : 0,
                      first + count < total ? stop + side : stop, width);
        gather_inputs(v, y, first, count, side, width);
        for (int p = 0; p < 36; p++) {
            fetch_next(x, first, p, width);
            fetch_next(shortcut, first, p, width);
            fetch_next(y, first, p, width);
            fetch_next(z, first - TILES, p, width);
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
                EACH(j, 4) PIXEL(z, i, j, width) = d[6 * i + j];
            }
        }
        add_moments(sums, z, start, stop, width);
    }
    free(v);
}

/* du starts as zeros. ut is u with each plane transposed. dy is from y's other uses, if any. */
INLINE void backward(float *g, float *du, double *sums, const float *dz, const float *dy,
                     const float *y, const float *x, const float *mean, const float *ut,
                     int images, int side, int width) {
    float *v = aligned_alloc(64, 72 * PLANE(width) * sizeof(float)), *m = v + 36 * PLANE(width);
    memset(v, 0, 72 * PLANE(width) * sizeof(float));
    for (int first = 0, total = images * side * side / 16; first < total; first += TILES) {
        int count = total - first < TILES ? total - first : TILES;
        gather_inputs(v, y, first, count, side, width);
        EACH_TILE(width) {
            vec d[36];
            (void)top;
            EACH(j, 4) {
                EACH(i, 4) d[6 * i + j] = PIXEL(dz, i, j, width);
                output_adjoint(d + j, 6);
            }
            EACH(i, 6) {
                output_adjoint(d + 6 * i, 1);
                EACH(j, 6) CELL(m, i, j, width) = d[6 * i + j];
            }
        }
        for (int p = 0; p < 36; p++) {
            float *vp = v + p * PLANE(width), *mp = m + p * PLANE(width);
            fetch_next(y, first, p, width);
            fetch_next(dz, first, p, width);
            fetch_next(g, first - TILES, p, width);
            multiply(du + p * width * width, vp, mp, width, count, width, 1, width, 1);
            fetch_next(x, first - TILES, p, width);
            fetch_next(dy, first - TILES, p, width);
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
                    if ((i < 2 && top) || (j < 2 && left)) d[6 * i + j] += PIXEL(g, i - 1, j - 1, width);
                    PIXEL(g, i - 1, j - 1, width) = d[6 * i + j];
                }
            }
        }
        /* The next tiles still add to the last line of pixels. */
        long start = first * 16L, stop = start + count * 16;
        mask_rows(g, sums, g, dy, y, x, mean, first ? start - side : 0,
                  first + count < total ? stop - side : stop, width);
    }
    free(v);
}

void convolve(float *y, float *z, double *sums, const float *x, const float *shortcut,
              const float *scale, const float *shift, const float *u, int images, int side,
              int width) {
    BY_WIDTH(forward, y, z, sums, x, shortcut, scale, shift, u, images, side);
}

void convolve_backward(float *g, float *du, double *sums, const float *dz, const float *dy,
                       const float *y, const float *x, const float *mean, const float *ut,
                       int images, int side, int width) {
    BY_WIDTH(backward, g, du, sums, dz, dy, y, x, mean, ut, images, side);
}
