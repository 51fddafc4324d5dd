// Point-to-point, collective and one-sided MPI among all ranks, with every word checked.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

// The largest size needs the rendezvous protocol, and so RDMA reads or writes.
static const int SIZES[] = {1, 500, 100000};
enum { LONGEST = 100000, ADDITIONS = 10 };

static int rank, ranks;

static long word(int from, int to, int index) { return (from * 64L + to + 1) * 1000003 + index * 7L; }

static void expect(const char *what, int index, long found, long wanted) {
    if (found == wanted) return;
    fprintf(stderr, "rank %d: word %d of %s is %ld, not %ld\n", rank, index, what, found, wanted);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void fill(long *words, int from, int to, int count) {
    for (int index = 0; index < count; index++) words[index] = word(from, to, index);
}

static void check(const char *what, const long *words, int from, int to, int count) {
    for (int index = 0; index < count; index++) expect(what, index, words[index], word(from, to, index));
}

static void point_to_point(long *out, long *in, int count) {
    for (int step = 1; step < ranks; step++) {
        int to = (rank + step) % ranks, from = (rank + ranks - step) % ranks;
        fill(out, rank, to, count);
        MPI_Sendrecv(out, count, MPI_LONG, to, step, in, count, MPI_LONG, from, step, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        check("a message", in, from, rank, count);
    }
}

static void collectives(long *out, long *in, int count) {
    fill(out, rank, 0, count);
    MPI_Allreduce(out, in, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    for (int index = 0; index < count; index++) {
        long sum = 0;
        for (int from = 0; from < ranks; from++) sum += word(from, 0, index);
        expect("a sum", index, in[index], sum);
    }
    MPI_Bcast(out, count, MPI_LONG, 1, MPI_COMM_WORLD);
    check("a broadcast", out, 1, 0, count);
    for (int to = 0; to < ranks; to++) fill(out + to * count, rank, to, count);
    MPI_Alltoall(out, count, MPI_LONG, in, count, MPI_LONG, MPI_COMM_WORLD);
    for (int from = 0; from < ranks; from++) check("an all-to-all", in + from * count, from, rank, count);
}

static void one_sided(long *out, long *in, int count) {
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    long *exposed = calloc(count + 1, sizeof(long)), one = 1, before;
    MPI_Win window;
    MPI_Win_create(exposed, (count + 1) * sizeof(long), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &window);

    fill(out, rank, next, count);
    MPI_Win_fence(0, window);
    MPI_Put(out, count, MPI_LONG, next, 1, count, MPI_LONG, window);
    MPI_Win_fence(0, window);
    check("a put", exposed + 1, previous, rank, count);
    MPI_Get(in, count, MPI_LONG, previous, 1, count, MPI_LONG, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    check("a get", in, (previous + ranks - 1) % ranks, previous, count);

    // Each addition must see another value, so what all of them saw has a known sum.
    long seen = 0, total = ranks * ADDITIONS;
    for (int round = 0; round < ADDITIONS; round++) {
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
        MPI_Fetch_and_op(&one, &before, MPI_LONG, 0, 0, MPI_SUM, window);
        MPI_Win_unlock(0, window);
        seen += before;
    }
    MPI_Allreduce(MPI_IN_PLACE, &seen, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    expect("what the additions fetched", 0, seen, total * (total - 1) / 2);
    MPI_Win_free(&window);
    expect("the counter", 0, exposed[0], rank == 0 ? total : 0);
    free(exposed);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    long *out = calloc(ranks * LONGEST, sizeof(long)), *in = calloc(ranks * LONGEST, sizeof(long));
    for (size_t size = 0; size < sizeof SIZES / sizeof *SIZES; size++) {
        point_to_point(out, in, SIZES[size]);
        collectives(out, in, SIZES[size]);
        one_sided(out, in, SIZES[size]);
    }
    printf("rank %d verified\n", rank);
    return MPI_Finalize();
}
