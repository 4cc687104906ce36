/// Borrowed names with their values, in order. The first `INLINE` are held without allocating.
///
/// A `SmallVec` would make the lifetime invariant, and would keep what it borrows until it is dropped.
#[derive(Clone, Debug)]
pub(crate) struct Table<'a, T, const INLINE: usize> {
    first: [Option<(&'a str, T)>; INLINE],
    rest: Vec<(&'a str, T)>,
}

impl<T, const INLINE: usize> Default for Table<'_, T, INLINE> {
    #[inline]
    fn default() -> Self {
        Self { first: [const { None }; INLINE], rest: Vec::new() }
    }
}

impl<'a, T, const INLINE: usize> Table<'a, T, INLINE> {
    /// Adds `value` at the end, or puts it in the place of the one that has that name.
    #[inline]
    pub(crate) fn set(&mut self, name: &'a str, value: T) {
        if let Some(slot) = self.first.iter_mut().find(|slot| slot.as_ref().is_none_or(|(known, _)| *known == name)) {
            *slot = Some((name, value));
        } else if let Some(slot) = self.rest.iter_mut().find(|(known, _)| *known == name) {
            slot.1 = value;
        } else {
            self.rest.push((name, value));
        }
    }

    #[inline]
    pub(crate) fn get(&self, name: &str) -> Option<&T> {
        self.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&'a str, &T)> {
        self.first.iter().map_while(Option::as_ref).chain(&self.rest).map(|(name, value)| (*name, value))
    }

    #[inline]
    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (&'a str, &mut T)> {
        self.first.iter_mut().map_while(Option::as_mut).chain(&mut self.rest).map(|(name, value)| (*name, value))
    }
}
