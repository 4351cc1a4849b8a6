/* Reading the weights. They pass through the staging block a window at a time, so the host never holds them twice. */

#include <errno.h>
#include <string.h>

#include "session.h"

enum { WINDOW_BYTES = 4 << 20, MAGIC_BYTES = 16, HEADER_BYTES = 48 };

static uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }

/* Row `k` has the CRC of a byte that `k` zeros follow, so that eight bytes can be taken at once. */
typedef uint32_t CrcTable[8][256];

static void fill_crc_table(CrcTable table) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 64; bit++) table[bit / 8][byte] = crc = crc >> 1 ^ (crc & 1 ? 0xedb88320u : 0);
    }
}

/* `nbytes` is a multiple of 8. */
static uint32_t extend_crc(CrcTable table, uint32_t crc, const char *bytes, size_t nbytes) {
    crc = ~crc;
    for (size_t at = 0; at < nbytes; at += 8) {
        uint64_t word;
        memcpy(&word, bytes + at, 8);
        word ^= crc;
        crc = 0;
#pragma GCC unroll 8
        for (int k = 0; k < 8; k++) crc ^= table[7 - k][word >> 8 * k & 255];
    }
    return ~crc;
}

static size_t read_some(Weights *weights, void *target, size_t nbytes) {
    if (weights->file) return fread(target, 1, nbytes, weights->file);
    nbytes = smaller(nbytes, weights->nbytes - weights->position);
    memcpy(target, weights->bytes + weights->position, nbytes);
    weights->position += nbytes;
    return nbytes;
}

static trivet_status refuse(const Weights *weights, const char *why) {
    if (weights->file && ferror(weights->file))
        return trivet_fail(TRIVET_BAD_WEIGHTS, "Can't read %s: %s. Check the path.", weights->name, strerror(errno));
    return trivet_fail(TRIVET_BAD_WEIGHTS, "%s %s. Use the file trivet.weights that was exported with this code.",
                       weights->name, why);
}

trivet_status trivet_identify_weights(Weights *weights) {
    unsigned char header[HEADER_BYTES];
    if (read_some(weights, header, HEADER_BYTES) < HEADER_BYTES || memcmp(header, trivet_model.header.at, MAGIC_BYTES))
        return refuse(weights, "does not hold the weights of an export");
    if (memcmp(header, trivet_model.header.at, HEADER_BYTES)) return refuse(weights, "belongs to another export");
    return TRIVET_OK;
}

/* Upload the parts of the program's segments that lie in a window of the file. */
static trivet_status upload_window(trivet_session *session, uint64_t start, uint64_t end) {
    EACH (segment, session->program->segments) {
        const uint64_t first = start > segment->position ? start : segment->position;
        const uint64_t last = smaller(end, segment->position + segment->home.nbytes);
        if (first >= last) continue;
        const Region home = {segment->home.block, segment->home.offset + first - segment->position, last - first};
        const Command copy = {UPLOAD, .source = {STAGING, first - start, home.nbytes}, .target = home};
        TRY(session->backend->execute(session, &copy, 1, true));
    }
    return TRIVET_OK;
}

trivet_status trivet_load_weights(trivet_session *session, Weights *weights) {
    if (weights->file && fseek(weights->file, 0, SEEK_SET)) return refuse(weights, "is not a regular file");
    weights->position = 0;
    CrcTable table;
    fill_crc_table(table);
    uint32_t crc = 0;
    const uint64_t window = smaller(WINDOW_BYTES, session->program->blocks.at[STAGING]);
    for (uint64_t start = 0; start < trivet_model.weight_bytes; start += window) {
        const size_t nbytes = smaller(window, trivet_model.weight_bytes - start);
        if (read_some(weights, session->staging, nbytes) < nbytes) return refuse(weights, "is cut short");
        crc = extend_crc(table, crc, session->staging, nbytes);
        TRY(upload_window(session, start, start + nbytes));
    }
    if (read_some(weights, session->staging, 1)) return refuse(weights, "is too long");
    return crc == trivet_model.weight_crc ? TRIVET_OK : refuse(weights, "is damaged, since its checksum is wrong");
}
