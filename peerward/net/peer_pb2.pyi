from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Greeting(_message.Message):
    __slots__ = ("protocol", "sender", "settings", "round", "boot", "leaving", "starting_hops", "features", "roster", "pull", "run", "incarnation", "finished", "finished_receiver")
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
    RUN_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    FINISHED_RECEIVER_FIELD_NUMBER: _ClassVar[int]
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
    run: str
    incarnation: int
    finished: bool
    finished_receiver: int
    def __init__(self, protocol: _Optional[int] = ..., sender: _Optional[int] = ..., settings: _Optional[_Mapping[str, str]] = ..., round: _Optional[int] = ..., boot: _Optional[int] = ..., leaving: bool = ..., starting_hops: _Optional[int] = ..., features: _Optional[_Iterable[str]] = ..., roster: _Optional[int] = ..., pull: bool = ..., run: _Optional[str] = ..., incarnation: _Optional[int] = ..., finished: bool = ..., finished_receiver: _Optional[int] = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ("protocol", "sender", "settings", "round", "size", "checksum", "features", "form", "base", "run", "incarnation", "scores", "repeat")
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
    RUN_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    REPEAT_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    sender: int
    settings: _containers.ScalarMap[str, str]
    round: int
    size: int
    checksum: int
    features: _containers.RepeatedScalarFieldContainer[str]
    form: int
    base: int
    run: str
    incarnation: int
    scores: bytes
    repeat: bool
    def __init__(self, protocol: _Optional[int] = ..., sender: _Optional[int] = ..., settings: _Optional[_Mapping[str, str]] = ..., round: _Optional[int] = ..., size: _Optional[int] = ..., checksum: _Optional[int] = ..., features: _Optional[_Iterable[str]] = ..., form: _Optional[int] = ..., base: _Optional[int] = ..., run: _Optional[str] = ..., incarnation: _Optional[int] = ..., scores: _Optional[bytes] = ..., repeat: bool = ...) -> None: ...

class SignedRoster(_message.Message):
    __slots__ = ("file",)
    FILE_FIELD_NUMBER: _ClassVar[int]
    file: bytes
    def __init__(self, file: _Optional[bytes] = ...) -> None: ...

class Statuses(_message.Message):
    __slots__ = ("sender", "run", "incarnation", "versions", "statuses", "checksum")
    class VersionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    SENDER_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    STATUSES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    sender: int
    run: str
    incarnation: int
    versions: _containers.ScalarMap[int, int]
    statuses: bytes
    checksum: int
    def __init__(self, sender: _Optional[int] = ..., run: _Optional[str] = ..., incarnation: _Optional[int] = ..., versions: _Optional[_Mapping[int, int]] = ..., statuses: _Optional[bytes] = ..., checksum: _Optional[int] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("refusal", "detail")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    detail: str
    def __init__(self, refusal: _Optional[str] = ..., detail: _Optional[str] = ...) -> None: ...
