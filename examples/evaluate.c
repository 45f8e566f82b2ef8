/* Evaluates positions with a network from `ranvier export --format bullet`, as an engine would.
 *
 *     cc -O2 -o evaluate examples/evaluate.c
 *     echo "8/8/6k1/8/3p4/8/1K2R3/8 b - - 0 1" | ./evaluate network.bin
 *
 * It reads a FEN a line and prints the mover's score. The defaults suit the recipe chess768; for the recipe
 * chess-buckets add -DBUCKETED. Give another width as -DUNITS=256. The machine must be little-endian.
 */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#ifdef BUCKETED
enum { KING_BUCKETS = 10, MIRRORED = 1, OUTPUT_BUCKETS = 8, USUAL_UNITS = 512 };
static const int KING_BUCKET[32] = {0, 1, 2, 3, 4, 4, 5, 5, 6, 6, 6, 6, 7, 7, 7, 7,
                                    8, 8, 8, 8, 8, 8, 8, 8, 9, 9, 9, 9, 9, 9, 9, 9};
#else
enum { KING_BUCKETS = 1, MIRRORED = 0, OUTPUT_BUCKETS = 1, USUAL_UNITS = 128 };
static const int KING_BUCKET[32] = {0};
#endif
#ifndef UNITS
#define UNITS USUAL_UNITS
#endif
enum { QA = 255, QB = 64, SCALE = 400, KING = 5 };

static struct {
    int16_t table[KING_BUCKETS * 768][UNITS], bias[UNITS];
    int16_t output_weights[OUTPUT_BUCKETS][2][UNITS], output_bias[OUTPUT_BUCKETS];
} network;

/* White is 0 and Black 1. Types run from pawn 0 to king 5, and squares from a1 = 0 to h8 = 63. */
typedef struct { int colour, type, square; } Piece;
typedef struct { Piece pieces[32]; int count, kings[2], mover; } Position;

static int feature(int viewer, int king, Piece piece) {
    int flip = (viewer ? 56 : 0) ^ (MIRRORED && king % 8 >= 4 ? 7 : 0);
    int bucket = KING_BUCKET[(king ^ flip) / 8 * 4 + (king ^ flip) % 4];
    return 768 * bucket + 384 * (piece.colour != viewer) + 64 * piece.type + (piece.square ^ flip);
}

/* An engine keeps both sides' accumulators, and for a move subtracts and adds the rows of the pieces that
 * changed. It starts one afresh like this only when that side's king changes its bucket or its mirroring. */
static void accumulate(int16_t *accumulator, const Position *position, int viewer) {
    memcpy(accumulator, network.bias, sizeof network.bias);
    for (int i = 0; i < position->count; i++) {
        const int16_t *row = network.table[feature(viewer, position->kings[viewer], position->pieces[i])];
        for (int unit = 0; unit < UNITS; unit++) accumulator[unit] += row[unit];
    }
}

static int evaluate(const Position *position) {
    int bucket = (position->count - 2) / ((32 + OUTPUT_BUCKETS - 1) / OUTPUT_BUCKETS);
    int64_t sum = 0;
    for (int view = 0; view < 2; view++) {
        int16_t accumulator[UNITS];
        accumulate(accumulator, position, position->mover ^ view);
        for (int unit = 0; unit < UNITS; unit++) {
            int clipped = accumulator[unit] < 0 ? 0 : accumulator[unit] > QA ? QA : accumulator[unit];
            sum += clipped * clipped * network.output_weights[bucket][view][unit];
        }
    }
    return (int)((sum / QA + network.output_bias[bucket]) * SCALE / (QA * QB));
}

static int parse(Position *position, const char *fen) {
    static const char letters[] = "PNBRQKpnbrqk";
    int place = 0;
    *position = (Position){.kings = {-1, -1}};
    for (; *fen && *fen != ' '; fen++) {
        const char *letter = strchr(letters, *fen);
        if (letter && place < 64 && position->count < 32) {
            Piece piece = {(int)(letter - letters) / 6, (int)(letter - letters) % 6, place++ ^ 56};
            position->pieces[position->count++] = piece;
            if (piece.type == KING) position->kings[piece.colour] = piece.square;
        } else if (*fen >= '1' && *fen <= '8') place += *fen - '0';
        else if (*fen != '/') return 0;
    }
    position->mover = *fen && fen[1] == 'b';
    return place == 64 && position->kings[0] >= 0 && position->kings[1] >= 0;
}

int main(int argc, char **argv) {
    char line[256];
    FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
    /* Up to 63 bytes of filling follow the network. */
    if (!file || fread(&network, sizeof network, 1, file) != 1 || fread(line, 1, 64, file) == 64) {
        fprintf(stderr, "usage: evaluate NETWORK, where NETWORK is a file of %zu bytes; for another width, compile with -DUNITS=N\n",
                sizeof network);
        return 2;
    }
    fclose(file);
    for (Position position; fgets(line, sizeof line, stdin);) {
        if (!parse(&position, line)) {
            fprintf(stderr, "not a position: %s", line);
            return 2;
        }
        printf("%d\n", evaluate(&position));
    }
    return 0;
}
