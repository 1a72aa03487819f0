"""What tokens cost. An unknown price is None, never zero."""

from __future__ import annotations

from typing import NamedTuple

from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Prices, Strict


class Rate(Strict):
    """US dollars per million tokens, for requests with more than `above` input tokens."""

    input: float
    output: float
    above: int = 0


class CachePrices(Strict):
    """What a cached token costs on demand, as a multiple of the price of input. None where no price is listed."""

    read: float | None = None
    write: float | None = None
    write_1h: float | None = None


class Caching(NamedTuple):
    """How a service bills its prompt cache, in multiples of the price of input."""

    read: float = 1.0
    write: float = 1.25
    write_1h: float = 2.0
    writes_unasked: bool = False
    stacks: bool = False  # a read in a job gets the batch discount too

    def saved_tokens(self, result: Result) -> float:
        """What the cache took off the bill, in tokens at the price of input. Writes make it negative."""
        whole = result.input_tokens or 0
        written = min(result.cache_write_tokens or 0, whole)
        read = min(result.cache_read_tokens or 0, whole - written)
        for_an_hour = min(result.cache_write_1h_tokens or 0, written)
        return read * (1 - self.read) + (written - for_an_hour) * (1 - self.write) + for_an_hour * (1 - self.write_1h)


# A model's listed prices replace these. A discount that the vendor does not promise is left out.
_CACHING = {
    "anthropic": Caching(read=0.1, stacks=True),
    "openai": Caching(writes_unasked=True, stacks=True),
    "azure": Caching(writes_unasked=True),
}

_NO_CACHING = Caching()


class Price(Strict):
    rates: tuple[Rate, ...]
    cache: CachePrices = CachePrices()

    @classmethod
    def flat(cls, input: float, output: float) -> Price:
        return cls(rates=(Rate(input=input, output=output),))

    def rate(self, input_tokens: int) -> Rate:
        found = self.rates[0]
        for rate in self.rates:
            if input_tokens > rate.above:
                found = rate
        return found

    def cost(self, input_tokens: int | None, output_tokens: int | None) -> float | None:
        rate = self.rate(input_tokens or 0)
        if (input_tokens is None and rate.input) or (output_tokens is None and rate.output):
            return None
        return ((input_tokens or 0) * rate.input + (output_tokens or 0) * rate.output) / 1e6

    def bill(self, result: Result, caching: Caching) -> tuple[float | None, float]:
        """What a result cost, and what the prompt cache saved of that."""
        if result.status == "error" and result.body is None:  # no model ran
            plain = self.cost(result.input_tokens or 0, result.output_tokens or 0)
        else:
            plain = self.cost(result.input_tokens, result.output_tokens)
        if not (result.cache_read_tokens or result.cache_write_tokens):
            return plain, 0.0
        saved = caching.saved_tokens(result) * self.rate(result.input_tokens or 0).input / 1e6
        return None if plain is None else plain - saved, saved

    def scaled(self, share: float) -> Price:
        return Price(
            rates=tuple(Rate(input=r.input * share, output=r.output * share, above=r.above) for r in self.rates)
        )


class PriceList(Strict):
    live: Price | None = None
    batch: Price | None = None

    @classmethod
    def of(cls, listed: Price | None, batch_share: float, override: Prices | None) -> PriceList:
        if override is None:
            return cls(live=listed, batch=listed and listed.scaled(batch_share))
        batch = Price.flat(
            override.input * batch_share if override.batch_input is None else override.batch_input,
            override.output * batch_share if override.batch_output is None else override.batch_output,
        )
        own = {"read": override.cache_read, "write": override.cache_write}
        cache = (listed.cache if listed else CachePrices()).model_copy(
            update={name: usd / override.input for name, usd in own.items() if usd is not None}
        )
        return cls(live=Price(rates=(Rate(input=override.input, output=override.output),), cache=cache), batch=batch)

    def price(self, *, live: bool) -> Price | None:
        return self.live if live else self.batch

    def expected(self, *, live: bool, flex: bool) -> Price | None:
        """For estimates. A bound takes `price`, since a service may answer a flex call at its standard tier."""
        return self.price(live=live and not flex)

    def bill(self, result: Result, service: str, *, live: bool) -> tuple[float | None, float | None]:
        """What a result cost, and what the prompt cache saved of that. A flex reply has the batch price."""
        live = live and not result.flex
        if (price := self.live if live else self.batch) is None:
            return None, None
        cached = result.cache_read_tokens or result.cache_write_tokens
        return price.bill(result, self.caching(service, live=live) if cached else _NO_CACHING)

    def caching(self, service: str, *, live: bool) -> Caching:
        """In multiples of the input price of `price(live=live)`."""
        listed = self.live.cache.model_dump(exclude_none=True) if self.live else {}
        terms = _CACHING.get(service, _NO_CACHING)._replace(**listed)
        if live or terms.stacks or not (self.live and self.batch and self.batch.rates[0].input):
            return terms
        # A read costs what it does on demand, unless the batch price is lower still.
        return terms._replace(read=min(1.0, terms.read * self.live.rates[0].input / self.batch.rates[0].input))


def list_price(provider: str, model: str) -> Price | None:
    """The on-demand price in the installed genai-prices table."""
    from genai_prices import Usage, calc_price

    try:
        listed = calc_price(Usage(input_tokens=1), model, provider_id=provider).model_price
    except LookupError:
        return None
    if listed.input_mtok is None:
        return None

    def per_million(price: object, above: int) -> float:
        reached = [tier.price for tier in getattr(price, "tiers", ()) if tier.start <= above]
        return float(reached[-1] if reached else getattr(price, "base", price) or 0)  # type: ignore[arg-type]

    def multiple(name: str, unlisted: float | None) -> float | None:
        price, base = getattr(listed, name, None), per_million(listed.input_mtok, 0)
        return round(per_million(price, 0) / base, 10) if price is not None and base else unlisted

    input, output = listed.input_mtok, listed.output_mtok
    steps = {0, *(tier.start for price in (input, output) for tier in getattr(price, "tiers", ()))}
    return Price(
        rates=tuple(
            Rate(input=per_million(input, above), output=per_million(output, above), above=above)
            for above in sorted(steps)
        ),
        cache=CachePrices(
            read=multiple("cache_read_mtok", 1.0),
            write=multiple("cache_write_mtok", 1.0),
            write_1h=multiple("cache_write_1h_mtok", None),
        ),
    )


def total(amounts: list[float | None]) -> float | None:
    """The sum, or None where any part of it is unknown."""
    known = [amount for amount in amounts if amount is not None]
    return round(sum(known), 10) if len(known) == len(amounts) else None
