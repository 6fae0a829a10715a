use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Deref, DerefMut};

/// A collection that takes one word until it is first changed. An idle tunnel has many, all empty.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Lazy<T>(Option<Box<T>>);

pub(crate) trait Collection: Default + 'static {
    const EMPTY: &Self;

    fn is_empty(&self) -> bool;
}

macro_rules! collections {
    ($($name:ident<$($parameter:ident),*>),*) => {$(
        impl<$($parameter: 'static),*> Collection for $name<$($parameter),*> {
            const EMPTY: &Self = &Self::new();

            fn is_empty(&self) -> bool {
                $name::is_empty(self)
            }
        }
    )*};
}

collections!(VecDeque<T>, BTreeSet<T>, BTreeMap<K, V>);

impl<T: Collection> Lazy<T> {
    /// Frees the collection if it is empty.
    pub fn shrink(&mut self) {
        self.0.take_if(|collection| collection.is_empty());
    }
}

impl<T: Collection> Deref for Lazy<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_deref().unwrap_or(T::EMPTY)
    }
}

impl<T: Collection> DerefMut for Lazy<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.get_or_insert_default()
    }
}
