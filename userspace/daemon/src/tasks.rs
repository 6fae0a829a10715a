//! Tasks that a successor can go on with. Each keeps what matters in a value beside its future, and
//! changes that only between its waits.

use slab::Slab;
use std::cell::RefCell;
use std::rc::Rc;

pub struct Tasks<T>(Rc<RefCell<Slab<Rc<T>>>>);

impl<T> Default for Tasks<T> {
    fn default() -> Self {
        Self(Rc::default())
    }
}

impl<T: 'static> Tasks<T> {
    /// Call inside a tokio `LocalSet`.
    pub fn spawn(&self, state: Rc<T>, run: impl AsyncFnOnce(&T) + 'static) {
        let (key, all) = (self.0.borrow_mut().insert(state.clone()), self.0.clone());
        tokio::task::spawn_local(async move {
            run(&state).await;
            all.borrow_mut().remove(key);
        });
    }

    pub fn count(&self) -> usize {
        self.0.borrow().len()
    }

    pub fn states(&self) -> Vec<Rc<T>> {
        self.0.borrow().iter().map(|(_, state)| state.clone()).collect()
    }
}
