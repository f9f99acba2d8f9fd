//! Values that one block lends to blocks in later layers, and the gradients that come back for them.
//!
//! Each layer has a tape of its own, so these go around the tapes. A loan outlasts the recomputation of either side.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use flashover_backend::Tensor;
use flashover_slots::{Traced, Var};

use super::context::columns_of;
use super::scope::Scope;

/// The lender's layer, or `None` for the entry. Each has at most one loan.
pub(super) type Lender = Option<usize>;

/// Those of one pass. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct Loans(Rc<RefCell<Ledger>>);

#[derive(Default)]
struct Ledger {
    values: HashMap<Lender, Tensor>,
    gradients: HashMap<Lender, Tensor>,
}

impl Scope<'_> {
    /// Lends `value`, and returns `carrier`, which the block must go on with: the loan's gradient joins the tape there.
    pub(super) fn lend(&mut self, value: Var, carrier: Var) -> Result<Var> {
        let (loans, lender) = (self.loans.clone(), self.layer);
        self.apply([value, carrier], |_, _, [value, carrier]| {
            loans.0.borrow_mut().values.insert(lender, value);
            Ok(Traced::new([carrier], move |[upstream]| {
                let mut ledger = loans.0.borrow_mut();
                let value = ledger.values.remove(&lender).expect("it was lent");
                Ok([ledger.gradients.remove(&lender).map_or_else(|| value.zeros_like(), Ok)?, upstream])
            }))
        })
    }

    /// Those `columns` of what an earlier layer has lent.
    pub(super) fn borrow(&mut self, lender: Lender, columns: Range<usize>) -> Result<Var> {
        let loans = self.loans.clone();
        self.apply([], |_, _, []| {
            let borrowed = columns_of(&loans.0.borrow().values[&lender], &columns)?;
            Ok(Traced::new([borrowed], move |[upstream]| {
                let Ledger { values, gradients } = &mut *loans.0.borrow_mut();
                let sum = gradients.remove(&lender).map_or_else(|| values[&lender].zeros_like(), Ok)?;
                sum.copy_columns(
                    columns.start,
                    &columns_of(&sum, &columns)?.add_scaled(&upstream, 1.0)?,
                    0..columns.len(),
                )?;
                gradients.insert(lender, sum);
                Ok([])
            }))
        })
    }
}
