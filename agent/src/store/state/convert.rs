//! Between a stored type and the model's. A rename in the model then changes a line of a table, and no file.

use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::model::{Breakage, Kind, Owner, PastLeak, Protocol, Runtime, State};

pub trait Stored<Live> {
    fn store(live: Live) -> Self;
    fn load(self) -> Live;
}

/// Converts with the two functions that are given.
macro_rules! convert {
    ($(impl[$($generics:tt)*] $stored:ty = $live:ty: $store:expr, $load:expr;)+) => {$(
        impl<$($generics)*> Stored<$live> for $stored {
            fn store(live: $live) -> Self {
                ($store as fn($live) -> Self)(live)
            }

            fn load(self) -> $live {
                ($load as fn(Self) -> $live)(self)
            }
        }
    )+};
}

/// Declares `Stored = Live { stored_field: Type = live_field }`. The live fields after `unsaved`
/// start from their defaults.
macro_rules! record {
    ($($name:ident = $live:path {
        $($(#[$meta:meta])* $field:ident: $type:ty = $from:ident),+
        $(; unsaved $($unsaved:ident),+)?
    })+) => {$(
        #[derive(Serialize, Deserialize)]
        pub struct $name { $($(#[$meta])* $field: $type,)+ }
        convert! { impl[] $name = $live:
            |live| Self { $($field: Stored::store(live.$from),)+ },
            |it| { use $live as Live; Live { $($from: it.$field.load(),)+ $($($unsaved: Default::default(),)+)? } };
        }
    )+};
}

/// The same for enums, whose variants are stored in snake case.
macro_rules! choice {
    ($($name:ident = $live:path {
        $($variant:ident $(($item:ty))? $({ $($field:ident: $type:ty = $from:ident),+ })? = $to:ident $(($it:ident))?),+
    })+) => {$(
        #[derive(Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum $name { $($variant $(($item))? $({ $($field: $type),+ })?),+ }
        convert! { impl[] $name = $live:
            |live| { use $live as Live; match live { $(
                Live::$to $(($it))? $({ $($from),+ })? =>
                    Self::$variant $((Stored::store($it)))? $({ $($field: Stored::store($from)),+ })?
            ),+ } },
            |stored| { use $live as Live; match stored { $(
                Self::$variant $(($it))? $({ $($field),+ })? =>
                    Live::$to $(($it.load()))? $({ $($from: $field.load()),+ })?
            ),+ } };
        }
    )+};
}

macro_rules! as_it_is {
    ($($type:ty),+) => { convert! { $(impl[] $type = $type: |live| live, |stored| stored;)+ } };
}

pub(super) use {choice, convert, record};

as_it_is!(bool, u8, u16, u32, u64, String, Arc<str>, IpAddr, SocketAddr, RangeInclusive<u16>);
// The JSON contract has frozen these already.
as_it_is!(Breakage, Kind, Owner, PastLeak, Protocol, Runtime, State);

convert! {
    impl[S: Stored<L>, L] Option<S> = Option<L>: |live| live.map(S::store), |stored| stored.map(S::load);
    impl[S: Stored<L>, L] Vec<S> = Vec<L>: |live| each(live, S::store), |stored| each(stored, S::load);
    impl[S: Stored<L>, L: Ord] Vec<S> = BTreeSet<L>: |live| each(live, S::store), |stored| each(stored, S::load);
    impl[S, L] Shared<S, L> = Arc<L>: |live| Shared(live, PhantomData), |stored| stored.0;
    impl[S: Stored<L>, L, T: Stored<M>, M] (S, T) = (L, M):
        |(a, b)| (S::store(a), T::store(b)), |(a, b)| (a.load(), b.load());
}

fn each<A, B, C: FromIterator<B>>(items: impl IntoIterator<Item = A>, convert: fn(A) -> B) -> C {
    items.into_iter().map(convert).collect()
}

/// What thousands of claims may share. It is converted only while it is written, to save memory.
pub struct Shared<S, L>(Arc<L>, PhantomData<S>);

impl<S: Stored<L> + Serialize, L: Clone> Serialize for Shared<S, L> {
    fn serialize<Out: Serializer>(&self, out: Out) -> Result<Out::Ok, Out::Error> {
        S::store(L::clone(&self.0)).serialize(out)
    }
}

impl<'de, S: Stored<L> + Deserialize<'de>, L> Deserialize<'de> for Shared<S, L> {
    fn deserialize<In: Deserializer<'de>>(input: In) -> Result<Self, In::Error> {
        Ok(Self(Arc::new(S::deserialize(input)?.load()), PhantomData))
    }
}
