//! Ordered tables of owned tensors.

use std::ops::Index;

use indexmap::IndexMap;
use poptorch_tensor::Tensor;

macro_rules! named_tensors {
    ($(#[$doc:meta])* $Table:ident) => {
        $(#[$doc])*
        ///
        /// Indexing by a name that is absent panics; [`get`](Self::get) does not.
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        pub struct $Table {
            tensors: IndexMap<String, Tensor>,
        }

        impl $Table {
            /// An empty table.
            pub fn new() -> Self {
                Self::default()
            }

            /// The number of tensors.
            pub fn len(&self) -> usize {
                self.tensors.len()
            }

            /// Whether there are none.
            pub fn is_empty(&self) -> bool {
                self.tensors.is_empty()
            }

            /// The tensor called `name`.
            pub fn get(&self, name: &str) -> Option<&Tensor> {
                self.tensors.get(name)
            }

            /// Adds a tensor at the end, or puts it in the place of the one that has that name, which is returned.
            pub fn insert(&mut self, name: impl Into<String>, tensor: Tensor) -> Option<Tensor> {
                self.tensors.insert(name.into(), tensor)
            }

            /// Takes out the tensor called `name`.
            pub fn remove(&mut self, name: &str) -> Option<Tensor> {
                self.tensors.shift_remove(name)
            }

            /// The tensors with their names, in order.
            #[inline]
            pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> + Clone {
                self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
            }

            /// The tensors for writing, with their names, in order.
            #[inline]
            pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = (&str, &mut Tensor)> {
                self.tensors.iter_mut().map(|(name, tensor)| (name.as_str(), tensor))
            }
        }

        impl Index<&str> for $Table {
            type Output = Tensor;

            fn index(&self, name: &str) -> &Tensor {
                self.get(name).unwrap_or_else(|| panic!("there is no tensor `{name}` among {:?}", self.tensors.keys()))
            }
        }

        impl<N: Into<String>> FromIterator<(N, Tensor)> for $Table {
            fn from_iter<I: IntoIterator<Item = (N, Tensor)>>(tensors: I) -> Self {
                Self { tensors: tensors.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect() }
            }
        }

        impl IntoIterator for $Table {
            type Item = (String, Tensor);
            type IntoIter = std::vec::IntoIter<(String, Tensor)>;

            fn into_iter(self) -> Self::IntoIter {
                Vec::from_iter(self.tensors).into_iter()
            }
        }
    };
}

named_tensors! {
    /// What a step gives back, by name, in the order in which the model declares it.
    Outputs
}

named_tensors! {
    /// The values of a model's weights and buffers, by name.
    Weights
}

#[cfg(test)]
mod tests {
    use poptorch_tensor::DType;

    use super::*;

    #[test]
    fn order_survives_replacing_and_removing() {
        let scalar = |value: f64| Tensor::scalar(DType::F32, value);
        let mut weights: Weights = ["d", "c", "b", "a"].map(|name| (name, scalar(0.0))).into_iter().collect();
        assert_eq!(weights.insert("b", scalar(1.0)), Some(scalar(0.0)));
        assert_eq!(weights.remove("d"), Some(scalar(0.0)));
        assert_eq!((&weights["b"], weights.get("d")), (&scalar(1.0), None));
        assert_eq!(weights.into_iter().map(|(name, _)| name).collect::<Vec<_>>(), ["c", "b", "a"]);
    }
}
