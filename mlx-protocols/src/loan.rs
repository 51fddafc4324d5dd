//! A key that opens one I/O's buffer to the peer, and outlives connections and recoveries.

use mlx_core::hal::Hal;
use mlx_core::rdma::{Buffer, LoanKey};

use crate::{Error, Link, Node};

/// A [`LoanKey`] that is made again when a lost connection or a recovery has ended it.
#[derive(Debug, Default)]
pub struct Loan {
    key: Option<LoanKey>,
    /// The serial number of its key's realm.
    realm: u64,
}

impl Loan {
    /// One that has no key yet.
    pub const fn new() -> Self {
        Self { key: None, realm: 0 }
    }

    /// Makes a key that only the peer of `link` can use, unless it has one. Call it after connecting, and
    /// [`reclaim`](Self::reclaim) before that.
    pub async fn prepare<H: Hal>(&mut self, node: &mut Node<'_, H>, link: &Link<H>) -> Result<(), Error> {
        let realm = link.realm.as_ref().ok_or(Error::Disconnected)?;
        if self.key.is_none() || self.realm != realm.serial {
            self.key = Some(node.device().create_loan_key(&realm.domain).await?);
            self.realm = realm.serial;
        }
        Ok(())
    }

    /// The key, to lend and recall with.
    #[inline]
    pub fn key(&mut self) -> Result<&mut LoanKey, Error> {
        self.key.as_mut().ok_or(Error::Invalid("the loan has no key"))
    }

    /// Takes the buffer back once its link is [closed](crate::Link::close), by destroying the key.
    ///
    /// If the card has failed, the key stays and keeps the buffer: try again after [`Node::serve`].
    pub async fn reclaim<H: Hal>(&mut self, node: &mut Node<'_, H>) -> Option<Buffer> {
        if let Some(buffer) = self.key.as_mut()?.take() {
            return Some(buffer);
        }
        node.device().revoke(self.key.take()?).await.unwrap_or_else(|refused| {
            self.key = Some(refused.returned);
            None
        })
    }
}
