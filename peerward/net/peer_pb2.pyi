from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Greeting(_message.Message):
    __slots__ = ("protocol", "sender", "settings", "round", "boot", "leaving", "starting_hops", "features", "roster", "pull")
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    BOOT_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    STARTING_HOPS_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    PULL_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    sender: int
    settings: _containers.ScalarMap[str, str]
    round: int
    boot: int
    leaving: bool
    starting_hops: int
    features: _containers.RepeatedScalarFieldContainer[str]
    roster: int
    pull: bool
    def __init__(self, protocol: _Optional[int] = ..., sender: _Optional[int] = ..., settings: _Optional[_Mapping[str, str]] = ..., round: _Optional[int] = ..., boot: _Optional[int] = ..., leaving: bool = ..., starting_hops: _Optional[int] = ..., features: _Optional[_Iterable[str]] = ..., roster: _Optional[int] = ..., pull: bool = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ("protocol", "sender", "settings", "round", "size", "checksum", "features", "form", "base")
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    sender: int
    settings: _containers.ScalarMap[str, str]
    round: int
    size: int
    checksum: int
    features: _containers.RepeatedScalarFieldContainer[str]
    form: int
    base: int
    def __init__(self, protocol: _Optional[int] = ..., sender: _Optional[int] = ..., settings: _Optional[_Mapping[str, str]] = ..., round: _Optional[int] = ..., size: _Optional[int] = ..., checksum: _Optional[int] = ..., features: _Optional[_Iterable[str]] = ..., form: _Optional[int] = ..., base: _Optional[int] = ...) -> None: ...

class SignedRoster(_message.Message):
    __slots__ = ("file",)
    FILE_FIELD_NUMBER: _ClassVar[int]
    file: bytes
    def __init__(self, file: _Optional[bytes] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("refusal", "detail")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    detail: str
    def __init__(self, refusal: _Optional[str] = ..., detail: _Optional[str] = ...) -> None: ...
