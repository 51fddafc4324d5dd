//! The functions that we lack. They are here so that the stock libraries never see our handles.

use std::ffi::{c_int, c_void};

use crate::boundary::{LACKING, status_of};

/// C's callers remove the arguments, so these can ignore them.
macro_rules! lacking {
    ($($kind:ty = $result:expr => $($name:ident)*;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $kind {
            $result
        }
    )*)*};
}

lacking! {
    *mut c_void = { LACKING.raise(); std::ptr::null_mut() } =>
        ibv_import_device ibv_import_pd ibv_import_mr ibv_import_dm ibv_reg_dmabuf_mr ibv_reg_mr_ex
        ibv_alloc_dmah ibv_alloc_buf ibv_reg_buf_mr ibv_create_comp_cntr;
    () = _ = LACKING.raise() => ibv_unimport_pd ibv_unimport_mr ibv_unimport_dm;
    c_int = LACKING.raise() =>
        ibv_query_ece ibv_set_ece ibv_query_port_speed _ibv_query_comp_cntr_caps ibv_qp_attach_comp_cntr;
    c_int = status_of(Err(LACKING)) =>
        ibv_rereg_mr rdma_set_local_ece rdma_get_remote_ece rdma_reject_ece rdma_resolve_addrinfo
        rdma_query_addrinfo rdma_write_cm_event rsocket;
}
