/* What programs count on, and no stock one shows. It needs one device, at 127.0.0.2. */
#include <arpa/inet.h>
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>

static struct sockaddr_in address(const char *ip, int port)
{
    return (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {inet_addr(ip)}};
}

/* A QP whose receives have all been flushed. */
static struct ibv_qp *flushed_pair(struct ibv_pd *pd, struct ibv_cq *cq, int receives)
{
    struct ibv_qp_init_attr wanted = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {1, receives, 1, 1, 0}};
    struct ibv_qp_attr idle = {.qp_state = IBV_QPS_INIT, .port_num = 1}, failed = {.qp_state = IBV_QPS_ERR};
    struct ibv_recv_wr receive = {0}, *refused;
    struct ibv_qp *qp = ibv_create_qp(pd, &wanted);
    assert(qp && !ibv_modify_qp(qp, &idle, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    while (receives--)
        assert(!ibv_post_recv(qp, &receive, &refused));
    assert(!ibv_modify_qp(qp, &failed, IBV_QP_STATE));
    return qp;
}

static void a_destroyed_pair_leaves_its_cq_empty(struct ibv_pd *pd)
{
    struct ibv_cq *cq = ibv_create_cq(pd->context, 31, NULL, NULL, 0);
    struct ibv_qp *spacers[3];
    struct ibv_wc completion;
    for (int round = 0; round < 3; round++) {
        assert(!ibv_destroy_qp(flushed_pair(pd, cq, 30)));
        /* It takes the number, so that the next QP has another. */
        spacers[round] = flushed_pair(pd, ibv_create_cq(pd->context, 1, NULL, NULL, 0), 1);
    }
    struct ibv_qp *last = flushed_pair(pd, cq, 30);
    for (int polled = 0, count; polled < 30; polled += count) {
        count = ibv_poll_cq(cq, 1, &completion);
        assert(count == 0 || (count == 1 && completion.qp_num == last->qp_num));
    }
    assert(ibv_poll_cq(cq, 1, &completion) == 0 && last->qp_num != spacers[0]->qp_num);
}

static void leaving_a_group_withdraws_its_event(struct rdma_cm_id *id)
{
    struct sockaddr_in group = address("239.0.0.1", 0);
    struct rdma_cm_event *event;
    assert(!rdma_join_multicast(id, (struct sockaddr *)&group, NULL));
    assert(!rdma_leave_multicast(id, (struct sockaddr *)&group));
    fcntl(id->channel->fd, F_SETFL, O_NONBLOCK);
    assert(rdma_get_cm_event(id->channel, &event) == -1 && errno == EAGAIN);
}

static void *accept_one(void *listener)
{
    struct rdma_cm_id *id;
    rdma_get_request(listener, &id);
    return NULL;
}

static void an_accepting_thread_can_be_cancelled(void)
{
    struct sockaddr_in own = address("127.0.0.2", 7000);
    struct rdma_cm_id *listener;
    pthread_t thread;
    void *result;
    assert(!rdma_create_id(NULL, &listener, NULL, RDMA_PS_TCP));
    assert(!rdma_bind_addr(listener, (struct sockaddr *)&own) && !rdma_listen(listener, 1));
    assert(!pthread_create(&thread, NULL, accept_one, listener) && !pthread_cancel(thread));
    assert(!pthread_join(thread, &result) && result == PTHREAD_CANCELED && !rdma_destroy_id(listener));
}

int main(void)
{
    struct sockaddr_in own = address("127.0.0.2", 0);
    struct rdma_cm_id *id;
    assert(!rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_UDP));
    assert(!rdma_bind_addr(id, (struct sockaddr *)&own));
    a_destroyed_pair_leaves_its_cq_empty(id->pd);
    leaving_a_group_withdraws_its_event(id);
    an_accepting_thread_can_be_cancelled();
    puts("ok: the corners of verbs and the CM");
}
